// The fused product on AMX. A unit's rows must be evenly spaced, so they are gathered first, and
// its sums can reach the vector registers only through memory.
#pragma once

#include "kernels/fused/pack.h"
#include "kernels/fused/tile.h"

namespace jq::JQ_ISA {
namespace {

constexpr int kUnitBlockWidth = 2 * kPanelColumns;

// A unit costs the same however few of its rows and depths are filled.
constexpr bool suits_matrix_unit(int64_t rows, int64_t depth) {
  constexpr int64_t kMaxDepth = 1 << 14;  // This bounds the scratch memory.
  return rows >= kUnitRows && depth >= kChunk && depth <= kMaxDepth;
}

template <int kRows, int kPanels>
JQ_INLINE void finish_stored(const int32_t* stored, const ByteStage& stage, int64_t column,
                             uint8_t* const* outputs, int64_t output_column) {
  I32 sums[kRows][kPanels];
  JQ_UNROLL
  for (int i = 0; i < kPanels; ++i) {
    const U32 start = U32(fields_at(stage, column + i * kLanes)[0]);
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      sums[row][i] = I32(load_as<U32>(stored + row * kUnitBlockWidth + i * kLanes) + start);
    }
  }
  finish_tile(sums, stage, column, outputs, output_column);
}

template <int kPanels>
void multiply_gathered(const ProductRows& rows, const ByteStage& stage, int64_t stride,
                       int64_t column, uint8_t* const* outputs, int64_t output_column) {
  constexpr int kLineStride = kPanels * kLineBytes, kFinishedRows = 8;
  const uint8_t* weights = rows.weights + column / kUnitBlockWidth * rows.block_bytes;
  alignas(64) int32_t stored[kBlockRows * kUnitBlockWidth];
  for (int row = 0; row < rows.count; row += kTileRows) {
    const auto multiply = [&](auto tile) JQ_LAMBDA {
      tile.clear();
      for (int64_t step = 0; step < rows.steps; step += kUnitRows) {
        tile.add_chunk(rows.scratch + row * stride + step * kQuad, stride,
                       weights + step * kLineStride, kLineStride, kLineBytes);
      }
      tile.store(stored + row * kUnitBlockWidth, kUnitBlockWidth);
    };
    rows.count - row > kUnitRows ? multiply(UnitTile<true, kPanels == 2>{})
                                 : multiply(UnitTile<false, kPanels == 2>{});
  }
  int row = 0;
  for (; row + kFinishedRows <= rows.count; row += kFinishedRows) {
    finish_stored<kFinishedRows, kPanels>(stored + row * kUnitBlockWidth, stage, column,
                                          outputs + row, output_column);
  }
  for (; row < rows.count; ++row) {
    finish_stored<1, kPanels>(stored + row * kUnitBlockWidth, stage, column, outputs + row,
                              output_column);
  }
}

void multiply_on_units(const ProductRows& shared, const ByteStage& stage) {
  const ProductRows rows = shared;  // a copy, which stores of bytes cannot alias
  // The spare chunk takes the last run's overrun. What follows a row's codes meets zero weights.
  const int64_t stride = ((rows.steps + kUnitRows - 1) / kUnitRows + 1) * kChunk;
  for (int row = 0; row < rows.count; ++row) {
    for (int64_t step = 0; step < rows.steps; step += rows.run_steps) {
      const uint8_t* from = rows.inputs[row] + rows.offsets[step];
      uint8_t* to = rows.scratch + row * stride + step * kQuad;
      for (int64_t at = 0; at < rows.run_steps * kQuad; at += kChunk) {
        store_as(to + at, load_as<I32>(from + at));
        __asm__("");  // or the compiler makes this loop a call of memcpy
      }
    }
  }
  configure_units();
  for (int64_t column = rows.first_column; column < rows.end_column; column += kUnitBlockWidth) {
    const bool is_wide = rows.end_column - column > kPanelColumns;
    store_block<kUnitBlockWidth>(rows, column, [&](uint8_t* const* outputs, int64_t at) JQ_LAMBDA {
      (is_wide ? multiply_gathered<2> : multiply_gathered<1>)(rows, stage, stride, column, outputs,
                                                              at);
    });
  }
  release_units();
}

constexpr FusedProduct kOnMatrixUnit = {kLanes,
                                        kQuad,
                                        kUnitBlockWidth,
                                        1,
                                        kChunk,
                                        kBlockRows,
                                        kTileRows,
                                        kProductsPerCycle,
                                        pack_blocks<kUnitBlockWidth>,
                                        multiply_on_units};

}  // namespace
}  // namespace jq::JQ_ISA
