// What every instruction set's product.h starts from.
#pragma once

#include "kernels/panel.h"
#include "kernels/product/api.h"

namespace jq::JQ_ISA {

struct PanelSums {
  I32 vector[kPanelVectors];
};

JQ_INLINE void prefetch_line(const int8_t* line) {
  constexpr int kAhead = 16 * kLineBytes;  // These lines take about as long as a miss in the cache.
  prefetch(line, kAhead);
}

// What kernels.cc gathers; each is defined in the file of its name or kind.
void stage_rows(const ByteMatrix&, uint8_t* staged);
void split_rows(const ByteMatrix&, uint8_t* planes);
void multiply(const BlockProduct&);
void stage_whole_rows(const ByteMatrix& planes, uint8_t* staged);
void multiply_whole_rows(const BlockProduct&);
void multiply_unpacked(const UnpackedProduct&);
void sum_rows(const ByteMatrix&, int32_t* sums);
void pack_panels(const ByteMatrix&, int8_t* panels, int64_t panel_bytes);
void correct(const Correction&, int rows, int columns, int32_t* sums);
void depthwise(const WindowRun&, const int16_t* weights, int64_t weight_stride, int32_t* sums);

}  // namespace jq::JQ_ISA
