// A tile of sums in registers, from its start to its bytes.
#pragma once

#include "kernels/fused/stage.h"

namespace jq::JQ_ISA {

template <int kRows, int kVectors>
JQ_INLINE void finish_tile(I32 (&sums)[kRows][kVectors], const ByteStage& stage, int64_t column,
                           uint8_t* const* outputs, int64_t output_column) {
  // A register of bytes holds four vectors, from as many whole rows as fit.
  static_assert(kVectors <= 4);
  constexpr int kPackRows = 4 / kVectors, kPacks = (kRows + kPackRows - 1) / kPackRows;
  Bytes packs[kPacks];
  with_product_rescaler(stage, [&](auto tag) JQ_LAMBDA {
    using Rescaler = typename decltype(tag)::Type;
    JQ_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const Rescaler rescale(fields_at(stage, column + vector * kLanes));
      JQ_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row][vector] = rescale(sums[row][vector]);
    }
    JQ_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      I32 four[4];
      JQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = pack * kPackRows + i / kVectors % kPackRows;
        four[i] = sums[row < kRows ? row : kRows - 1][i % kVectors];
      }
      packs[pack] = Rescaler::pack(four, stage.zero_point);
    }
  });
  if (stage.low > 0 || stage.high < UINT8_MAX || stage.flip) {
    const ByteClamp clamp(stage);
    JQ_UNROLL
    for (int i = 0; i < kPacks; ++i) packs[i] = clamp(packs[i]);
  }
  if (stage.table) {
    const ByteTable table(stage.table);
    JQ_UNROLL
    for (int i = 0; i < kPacks; ++i) packs[i] = look_up_bytes(table, packs[i]);
  }
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    store_part<kVectors>(outputs[row] + output_column, packs[row / kPackRows],
                         row % kPackRows * kVectors);
  }
}

// Calls compute(outputs, output_column), which stores whole vectors. Where the result ends inside
// one, they go to the stack, and are then cut short.
template <int kBlockWidth, class Compute>
JQ_INLINE void store_block(const ProductRows& rows, int64_t column, Compute compute) {
  const int64_t left = rows.end_column - column;
  const bool is_ragged = left < kBlockWidth && left % kLanes != 0;
  alignas(64) uint8_t spare[kBlockRows][kBlockWidth];
  uint8_t* spare_rows[kBlockRows];
  for (int row = 0; is_ragged && row < rows.count; ++row) spare_rows[row] = spare[row];
  compute(is_ragged ? spare_rows : rows.outputs, is_ragged ? 0 : column);
  uint8_t* const* const outputs = rows.outputs;
  for (int row = 0, count = is_ragged ? rows.count : 0; row < count; ++row) {
    copy_first<kBlockWidth / 2>(outputs[row] + column, spare[row], left);
  }
}

}  // namespace jq::JQ_ISA
