// What every instruction set's fused.h starts from.
#pragma once

#include "bytes.h"
#include "kernels/fused/api.h"
#include "product.h"

namespace jq::JQ_ISA {

template <class T>
struct Tag {
  using Type = T;
};

template <int kSize>
struct ByteVector {
  typedef uint8_t Type __attribute__((vector_size(kSize)));
};

// Copies each row's codes to scratch as `add_steps` reads them, and gives where each ends. Only the
// sets with kStagedCodeBytes define it.
void stage_steps(ProductRows, const uint8_t** ends);

// What kernels.cc gathers; each is defined beside its kernel.
bool prepare_stage(const StageParameters&, ByteStage&, int32_t* fields);
const FusedProduct* select_fused_product(int64_t rows, int64_t depth);
const FusedDepthwise* select_fused_depthwise(int64_t window, int64_t stride);
void copy_rows(const RowCopy&);
void transpose(const Transposition&, int item_size);
void interleave(const uint8_t* from, int64_t stride, int planes, int64_t count, uint8_t* to);

}  // namespace jq::JQ_ISA
