// Products (see portable/product.h) for plain NEON. Two full-range products overflow 16 bits, so
// both sides are widened.
#pragma once

#include "isa/neon/shorts.h"

namespace jq::JQ_ISA {

constexpr int kTileRows = 4, kTilePanels = 1;
constexpr int kStagedWidth = 2;
constexpr int kProductsPerCycle = 4;

JQ_INLINE void stage_codes(const uint8_t* codes, uint8_t flip, uint8_t* to) {
  JQ_UNROLL
  for (int at = 0; at < kChunk; at += 16) {
    const int8x16_t bytes = load_flipped(codes + at, flip);
    store_as(to + 2 * at, vmovl_s8(vget_low_s8(bytes)));
    store_as(to + 2 * at + 16, vmovl_high_s8(bytes));
  }
}

using Quad = int16x4_t;
JQ_INLINE Quad load_quad(const uint8_t* chunk, int64_t index) {
  return load_as<Quad>(chunk + index * sizeof(Quad));
}

// The first and the last eight columns, at each depth.
struct Line {
  int16x8_t low[kQuad], high[kQuad];
};
JQ_INLINE Line load_line(const int8_t* from) {
  const int8x16x4_t depths = vld4q_s8(from);
  Line line;
  JQ_UNROLL
  for (int i = 0; i < kQuad; ++i) {
    line.low[i] = vmovl_s8(vget_low_s8(depths.val[i]));
    line.high[i] = vmovl_high_s8(depths.val[i]);
  }
  return line;
}

template <int kDepth = 0>
JQ_INLINE void add_dots(PanelSums& sums, Quad codes, const Line& line) {
  I32* sum = sums.vector;
  sum[0] = vmlal_lane_s16(sum[0], vget_low_s16(line.low[kDepth]), codes, kDepth);
  sum[1] = vmlal_high_lane_s16(sum[1], line.low[kDepth], codes, kDepth);
  sum[2] = vmlal_lane_s16(sum[2], vget_low_s16(line.high[kDepth]), codes, kDepth);
  sum[3] = vmlal_high_lane_s16(sum[3], line.high[kDepth], codes, kDepth);
  if constexpr (kDepth + 1 < kQuad) add_dots<kDepth + 1>(sums, codes, line);
}

}  // namespace jq::JQ_ISA

#include "kernels/product/quads.h"
