// The vocabulary of the matrix and depthwise kernels, in plain C++. This file is its specification.
#pragma once

#include "kernels/product/base.h"

namespace jq::JQ_ISA {

// The tile of sums that fits in the registers.
constexpr int kTileRows = 4, kTilePanels = 1;
// See ProductKernels.
constexpr int kStagedWidth = 1;
constexpr bool kSignedRows = true;
constexpr int kProductsPerCycle = 2;

// Stores a chunk of one row in the form that `load_quad` reads.
JQ_INLINE void stage_codes(const uint8_t* __restrict codes, uint8_t flip, uint8_t* __restrict to) {
  for (int i = 0; i < kChunk; ++i) to[i] = codes[i] ^ flip;
}

using Quad = const int8_t*;
JQ_INLINE Quad load_quad(const uint8_t* chunk, int64_t index) {
  return reinterpret_cast<const int8_t*>(chunk) + index * kQuad;
}

using Line = const int8_t*;
JQ_INLINE Line load_line(const int8_t* line) { return line; }

// Adds to each column's sum the dot product of its four weights with `codes`. It may wrap.
JQ_INLINE void add_dots(PanelSums& sums, Quad codes, Line line) {
  for (int column = 0; column < kPanelColumns; ++column, line += kQuad) {
    const uint32_t dot =
        codes[0] * line[0] + codes[1] * line[1] + codes[2] * line[2] + codes[3] * line[3];
    sums.vector[column] = static_cast<int32_t>(sums.vector[column] + dot);
  }
}

// kShortLanes 16-bit integers, and as many sums of their products, which may wrap.
constexpr int kShortLanes = 1;
using Shorts = int32_t;
using ShortSums = uint32_t;
template <class T>
JQ_INLINE Shorts load_shorts(const T* from) {
  return *from;
}
JQ_INLINE void add_products(ShortSums& sums, Shorts codes, Shorts weights) {
  sums += codes * weights;
}
JQ_INLINE void store_sums(int32_t* to, ShortSums sums) { store_as(to, sums); }

}  // namespace jq::JQ_ISA

#include "isa/short_pairs.h"
#include "kernels/product/quads.h"
