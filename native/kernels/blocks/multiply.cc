// Multiplies a tile of quantized rows by a strip of weights. For each row and column, in float32:
//
//   total = total + float(sum of the block's products) * (row's scale * column's scale)
//
// If the weights have offsets, a block's term also gains row's real sum * column's offset.
#include "blocks.h"
#include "kernels/blocks/parameters.h"

namespace jq::JQ_ISA {
namespace {

// The sums start from what cancels the zero points, and the offset with which weights are read.
template <Codes kCodes, int kRows, int kVectors>
JQ_INLINE void start_sums(I32 (&sums)[kRows][kVectors], const RowBlock* rows,
                          const WeightStrip& strip, ParameterPlaces places, int64_t block) {
  if (is_table(kCodes) || !has_zero_points(strip)) {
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
        -offset_of(kCodes, kByteOffset) - load_zero_point(strip, places.of(i, block));
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row)
      sums[row][i] = bit_cast<I32>(bit_cast<U32>(factor) * static_cast<uint32_t>(rows[row].sum));
  }
}

template <bool kHasOffsets, int kRows, int kVectors>
JQ_INLINE void add_terms(F32 (&totals)[kRows][kVectors], const I32 (&sums)[kRows][kVectors],
                         const RowBlock* rows, const F32 (&scales)[kVectors],
                         const F32 (&offsets)[kVectors]) {
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const F32 product = to_float(sums[row][i]) * (scales[i] * rows[row].scale);
      totals[row][i] += kHasOffsets ? product + offsets[i] * rows[row].real_sum : product;
    }
  }
}

template <Codes kCodes, int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const RowTile& tile, const Blocks blocks,
                                             const WeightStrip strip, int column, float* totals) {
  constexpr bool kHasSpills = kCodes == Codes::kBytesWithSpills;
  OctetLines<kCodes> lines = {
      strip.panels + column / kPanelColumns * strip.panel_bytes + column % kPanelColumns * kQuad,
      strip.panel_bytes,
      {blocks.table, offset_of(blocks.codes, kByteOffset)}};
  const ParameterPlaces places(strip, column);
  const int8_t* codes = tile.codes;
  const RowBlock* rows = tile.blocks;
  F32 running[kRows][kVectors] = {};
  for (int64_t block = 0; block < (kHasSpills ? 1 : blocks.count); ++block, rows += kRows) {
    // The parameters come first, so that the products hide the time that decoding them takes.
    F32 scales[kVectors], offsets[kVectors] = {};
    const bool has_offsets =
        (kCodes == Codes::kFourBits || kCodes == Codes::kSixBits) && blocks.has_offsets;
    load_parameters<false>(scales, strip, blocks, places, block);
    if (has_offsets) load_parameters<true>(offsets, strip, blocks, places, block);
    I32 sums[kRows][kVectors];
    start_sums<kCodes>(sums, rows, strip, places, block);
    add_octets(sums, codes, lines, blocks.octets);
    if constexpr (kHasSpills) add_spills(sums, tile, lines);
    codes += blocks.octets * kRows * kOctet, lines.skip(blocks.octets);
    if (has_offsets) {
      add_terms<true>(running, sums, rows, scales, offsets);
    } else {
      add_terms<false>(running, sums, rows, scales, offsets);
    }
  }
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i)
      store_as(totals + row * kBlockColumns + column + i * kLanes, running[row][i]);
  }
}

template <Codes kCodes, int kRows = kOctetRows>
void multiply_as(const RowTile& tile, const Blocks& blocks, const WeightStrip& strip,
                 float* totals) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return multiply_as<kCodes, kRows - 1>(tile, blocks, strip, totals);
  }
  constexpr int kMost = 4 * kRows <= kOctetSums ? 4 : 2 * kRows <= kOctetSums ? 2 : 1;
  // One row waits for memory, which is fastest as one stream: a panel at a time.
  constexpr int kVectors = kRows == 1 && kPanelVectors < kMost ? kPanelVectors : kMost;
  const int end = (strip.columns + kPanelColumns - 1) / kPanelColumns * kPanelColumns;
  int column = 0;
  for (; column + kVectors * kLanes <= end; column += kVectors * kLanes)
    multiply_tile<kCodes, kRows, kVectors>(tile, blocks, strip, column, totals);
  if constexpr (kVectors > kPanelVectors) {
    for (; column < end; column += kPanelColumns)
      multiply_tile<kCodes, kRows, kPanelVectors>(tile, blocks, strip, column, totals);
  }
}

}  // namespace

void multiply_blocks(const RowTile& tile, const Blocks& blocks, const WeightStrip& strip,
                     float* totals) {
  // These are in the order of Codes. A set has a kernel of its own only where that gains.
  constexpr decltype(&multiply_blocks) kKernels[] = {
      multiply_as<Codes::kFourBits>,
      multiply_as<Codes::kSixBits>,
      multiply_as<Codes::kBytes>,
      multiply_as < kSpills ? Codes::kBytesWithSpills : Codes::kBytes >,
      multiply_as<Codes::kTable>,
      multiply_as < kSumsIn16Bits ? Codes::kSmallTable : Codes::kTable > };
  kKernels[static_cast<int>(blocks.codes)](tile, blocks, strip, totals);
}

}  // namespace jq::JQ_ISA
