// Multiplies a tile of quantized rows by a strip of weights. For each row and column, in float32:
//
//   total = total + float(sum of the block's products) * (row's scale * column's scale)
#include "blocks.h"
#include "kernels/blocks/parameters.h"

namespace jq::JQ_ISA {
namespace {

// The sums start from what cancels the zero points, and the offset with which weights are read.
template <int kBits, int kRows, int kVectors>
JQ_INLINE void start_sums(I32 (&sums)[kRows][kVectors], const RowBlock* rows,
                          const WeightStrip& strip, ParameterPlaces places, int64_t block) {
  if (!has_zero_points(strip)) {
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) sums[row][i] = splat(rows[row].start);
    }
    return;
  }
  JQ_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const I32 factor =
        -(kBits == 4 ? kNibbleOffset : kByteOffset) - load_zero_point(strip, places.of(i, block));
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row)
      sums[row][i] = bit_cast<I32>(bit_cast<U32>(factor) * static_cast<uint32_t>(rows[row].sum));
  }
}

template <int kBits, bool kHasSpills, int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const RowTile& tile, const Blocks blocks,
                                             const WeightStrip strip, int column, float* totals) {
  const int panel = column / kPanelColumns, place = column % kPanelColumns;
  OctetLines<kBits> lines = {strip.panels + panel * strip.panel_bytes + place * kQuad,
                             strip.panel_bytes};
  const ParameterPlaces places = {panel * blocks.count * kPanelColumns + place,
                                  blocks.count * kPanelColumns};
  const int8_t* codes = tile.codes;
  const RowBlock* rows = tile.blocks;
  F32 running[kRows][kVectors] = {};
  for (int64_t block = 0; block < (kHasSpills ? 1 : blocks.count); ++block, rows += kRows) {
    I32 sums[kRows][kVectors];
    start_sums<kBits>(sums, rows, strip, places, block);
    if constexpr (kHasSpills) {
      add_with_spills(sums, tile, lines, blocks.octets);
    } else {
      add_octets(sums, codes, lines, blocks.octets);
    }
    codes += blocks.octets * kRows * kOctet, lines.first += blocks.octets * lines.kBytes;
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const F32 scale = load_scale(strip, places.of(i, block));
      JQ_UNROLL
      for (int row = 0; row < kRows; ++row)
        running[row][i] += to_float(sums[row][i]) * (scale * rows[row].scale);
    }
  }
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i)
      store_as(totals + row * kBlockColumns + column + i * kLanes, running[row][i]);
  }
}

template <int kBits, bool kHasSpills, int kRows = kOctetRows>
void multiply_as(const RowTile& tile, const Blocks& blocks, const WeightStrip& strip,
                 float* totals) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows)
      return multiply_as<kBits, kHasSpills, kRows - 1>(tile, blocks, strip, totals);
  }
  constexpr int kMost = 4 * kRows <= kOctetSums ? 4 : 2 * kRows <= kOctetSums ? 2 : 1;
  // One row waits for memory, which is fastest as one stream: a panel at a time.
  constexpr int kVectors = kRows == 1 && kPanelVectors < kMost ? kPanelVectors : kMost;
  const int end = (strip.columns + kPanelColumns - 1) / kPanelColumns * kPanelColumns;
  int column = 0;
  for (; column + kVectors * kLanes <= end; column += kVectors * kLanes)
    multiply_tile<kBits, kHasSpills, kRows, kVectors>(tile, blocks, strip, column, totals);
  if constexpr (kVectors > kPanelVectors) {
    for (; column < end; column += kPanelColumns)
      multiply_tile<kBits, kHasSpills, kRows, kPanelVectors>(tile, blocks, strip, column, totals);
  }
}

}  // namespace

void multiply_blocks(const RowTile& tile, const Blocks& blocks, const WeightStrip& strip,
                     float* totals) {
  (blocks.bits == 4 ? multiply_as<4, false>
   : tile.spills    ? multiply_as<8, kSpills>
                    : multiply_as<8, false>)(tile, blocks, strip, totals);
}

}  // namespace jq::JQ_ISA
