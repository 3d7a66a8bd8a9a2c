// A tile of sums in registers, from its start to its bytes.
#pragma once

#include "kernels/fused/stage.h"

namespace jq::JQ_ISA {

template <int kRows, int kVectors>
JQ_INLINE void finish_tile(I32 (&sums)[kRows][kVectors], const ByteStage& stage, int64_t column,
                           uint8_t* const* outputs, int64_t output_column) {
  with_stage_rounding(stage, [&](auto mode) JQ_LAMBDA {
    JQ_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const ColumnRescaler<mode.value> rescale(fields_at(stage, column + vector * kLanes));
      JQ_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row][vector] = rescale(sums[row][vector]);
    }
  });
  // A register of bytes holds four vectors, from as many whole rows as fit.
  static_assert(kVectors <= 4);
  constexpr int kPackRows = 4 / kVectors, kPacks = (kRows + kPackRows - 1) / kPackRows;
  Bytes packs[kPacks];
  const Narrower narrow(stage);
  JQ_UNROLL
  for (int pack = 0; pack < kPacks; ++pack) {
    I32 four[4];
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = pack * kPackRows + i / kVectors % kPackRows;
      four[i] = sums[row < kRows ? row : kRows - 1][i % kVectors];
    }
    packs[pack] = narrow(four);
  }
  if (stage.table) {
    const ByteTable table(stage.table);
    JQ_UNROLL
    for (Bytes& pack : packs) pack = look_up_bytes(table, pack);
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
  uint8_t spare[kBlockRows][kBlockWidth];
  uint8_t* spare_rows[kBlockRows];
  for (int row = 0; is_ragged && row < rows.count; ++row) spare_rows[row] = spare[row];
  compute(is_ragged ? spare_rows : rows.outputs, is_ragged ? 0 : column);
  for (int row = 0; is_ragged && row < rows.count; ++row) {
    copy_short(rows.outputs[row] + column, spare[row], left % kBlockWidth);
  }
}

}  // namespace jq::JQ_ISA
