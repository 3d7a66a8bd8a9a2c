// What every instruction set's fused.h starts from.
#pragma once

#include "bytes.h"
#include "kernels/fused/api.h"
#include "product.h"

namespace jq::JQ_ISA {

template <int kSize>
struct ByteVector {
  typedef uint8_t Type __attribute__((vector_size(kSize)));
};

// What kernels.cc gathers; each is defined beside its kernel.
bool prepare_stage(const StageParameters&, ByteStage&, int32_t* fields);
const FusedProduct* select_fused_product(int64_t rows, int64_t depth);
const FusedDepthwise* select_fused_depthwise(int64_t window, int64_t stride);
void copy_rows(const RowCopy&);

}  // namespace jq::JQ_ISA
