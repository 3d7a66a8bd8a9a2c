// Products (see portable/product.h) for NEON with the dot-product extension.
#pragma once

#include "isa/neon/shorts.h"

namespace jq::JQ_ISA {

constexpr int kTileRows = 6, kTilePanels = 1;
constexpr int kStagedWidth = 1;
constexpr int kProductsPerCycle = 32;

JQ_INLINE void stage_codes(const uint8_t* codes, uint8_t flip, uint8_t* to) {
  JQ_UNROLL
  for (int at = 0; at < kChunk; at += 16) store_as(to + at, load_flipped(codes + at, flip));
}

using Quad = int8x16_t;
JQ_INLINE Quad load_quad(const uint8_t* chunk, int64_t index) {
  return vreinterpretq_s8_s32(splat(load_as<int32_t>(chunk + index * kQuad)));
}

struct Line {
  int8x16_t vector[kPanelVectors];
};
JQ_INLINE Line load_line(const int8_t* from) {
  return {{vld1q_s8(from), vld1q_s8(from + 16), vld1q_s8(from + 32), vld1q_s8(from + 48)}};
}

JQ_INLINE void add_dots(PanelSums& sums, Quad codes, const Line& line) {
  JQ_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) {
    sums.vector[i] = vdotq_s32(sums.vector[i], codes, line.vector[i]);
  }
}

}  // namespace jq::JQ_ISA

#include "kernels/product/quads.h"
