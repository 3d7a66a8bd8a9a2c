// A tile of sums held in registers, written over the vocabulary of portable/product.h.
#pragma once

namespace jq::JQ_ISA {

constexpr int kRowStep = 1;

JQ_INLINE void stage_chunk(const uint8_t* codes, uint8_t flip, uint8_t* tile, int row) {
  stage_codes(codes, flip, tile + row * kChunk * kStagedWidth);
}

template <int kRows, int kPanels>
void multiply_tile(const uint8_t* staged, const int8_t* panels, int64_t panel_bytes, int64_t depth,
                   int32_t* result) {
  constexpr int kRowBytes = kChunk * kStagedWidth;
  PanelSums sums[kRows][kPanels] = {};
  for (; depth > 0; depth -= kChunk, staged += kTileRows * kRowBytes) {
    const int64_t quads = ((depth < kChunk ? depth : kChunk) + kQuad - 1) / kQuad;
    for (int64_t quad = 0; quad < quads; ++quad, panels += kLineBytes) {
      Line lines[kPanels];
      JQ_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        // With few rows, the weights cannot arrive as fast as they are used.
        if constexpr (kRows <= 4) prefetch_line(panels + panel * panel_bytes);
        lines[panel] = load_line(panels + panel * panel_bytes);
      }
      JQ_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Quad codes = load_quad(staged + row * kRowBytes, quad);
        JQ_UNROLL
        for (int panel = 0; panel < kPanels; ++panel)
          add_dots(sums[row][panel], codes, lines[panel]);
      }
    }
  }
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    JQ_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      JQ_UNROLL
      for (int i = 0; i < kPanelVectors; ++i) {
        store_as(result + row * kBlockColumns + panel * kPanelColumns + i * kLanes,
                 sums[row][panel].vector[i]);
      }
    }
  }
}

}  // namespace jq::JQ_ISA

#include "kernels/product/tiles.h"
