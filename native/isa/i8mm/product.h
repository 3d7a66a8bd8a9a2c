// Products (see portable/product.h) for NEON with i8mm. One instruction multiplies two rows by two
// columns over eight depths, so rows are staged in pairs and two lines are zipped together.
#pragma once

#include "isa/i8mm/squares.h"
#include "isa/neon/shorts.h"

namespace jq::JQ_ISA {

constexpr int kTileRows = 12, kRowStep = 2, kTilePanels = 1;
constexpr int kStagedWidth = 1;
constexpr int kProductsPerCycle = 64;

JQ_INLINE void stage_chunk(const uint8_t* codes, uint8_t flip, uint8_t* tile, int row) {
  uint8_t* to = tile + row / 2 * 2 * kChunk + row % 2 * kDepthMultiple;
  JQ_UNROLL
  for (int at = 0; at < kChunk; at += 16) {
    const int8x16_t bytes = load_flipped(codes + at, flip);
    store_as(to + 2 * at, vget_low_s8(bytes));
    store_as(to + 2 * at + 16, vget_high_s8(bytes));
  }
}

// Eight columns, since the sums of a whole panel would not fit in the registers.
template <int kPairs>
JQ_INLINE void multiply_half(const uint8_t* staged, const int8_t* lines, int64_t depth,
                             int32_t* result) {
  I32 sums[kPairs][4] = {};
  for (; depth > 0; depth -= kChunk, staged += kTileRows * kChunk) {
    const int64_t end = depth < kChunk ? depth : kChunk;
    for (int64_t at = 0; at < end; at += kDepthMultiple, lines += 2 * kLineBytes) {
      int8x16_t columns[4];
      JQ_UNROLL
      for (int i = 0; i < 2; ++i) {
        const I32 first = load_as<I32>(lines + 16 * i);
        const I32 second = load_as<I32>(lines + kLineBytes + 16 * i);
        columns[2 * i] = vreinterpretq_s8_s32(vzip1q_s32(first, second));
        columns[2 * i + 1] = vreinterpretq_s8_s32(vzip2q_s32(first, second));
      }
      JQ_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const auto rows = load_as<int8x16_t>(staged + 2 * (pair * kChunk + at));
        JQ_UNROLL
        for (int i = 0; i < 4; ++i) sums[pair][i] = vmmlaq_s32(sums[pair][i], rows, columns[i]);
      }
    }
  }
  JQ_UNROLL
  for (int pair = 0; pair < kPairs; ++pair, result += 2 * kBlockColumns) {
    JQ_UNROLL
    for (int i = 0; i < 2; ++i) {
      swap_halves(sums[pair][2 * i], sums[pair][2 * i + 1]);
      store_as(result + i * kLanes, sums[pair][2 * i]);
      store_as(result + kBlockColumns + i * kLanes, sums[pair][2 * i + 1]);
    }
  }
}

template <int kRows, int kPanels>
void multiply_tile(const uint8_t* staged, const int8_t* panel, int64_t, int64_t depth,
                   int32_t* result) {
  for (int column = 0; column < kPanelColumns; column += kPanelColumns / 2) {
    multiply_half<kRows / 2>(staged, panel + column * kQuad, depth, result + column);
  }
}

}  // namespace jq::JQ_ISA

#include "kernels/product/tiles.h"
