// Rows of int16. Their high and their low bytes are multiplied as two rows, unless the instruction
// set widens every code to 16 bits anyway.
#include "product.h"

namespace jq::JQ_ISA {
namespace {

// The sum of so many products of an int16 and an int8 fits in an int32.
constexpr int64_t kSectionDepth = 7 * kChunk;

JQ_INLINE int64_t section_bytes(int64_t rows) {
  return (rows + kTileRows - 1) / kTileRows * kTileRows * kSectionDepth * sizeof(int16_t);
}

}  // namespace

void split_rows(const ByteMatrix& shared, uint8_t* planes) {
  const ByteMatrix matrix = shared;  // a copy, which stores of bytes cannot alias
  for (int row = 0; row < matrix.rows; ++row) {
    const uint8_t* __restrict from = matrix.data + row * matrix.stride;
    uint8_t* __restrict high = planes + row * matrix.columns;
    uint8_t* __restrict low = high + matrix.rows * matrix.columns;
    for (int64_t i = 0; i < matrix.columns; ++i)
      low[i] = from[2 * i], high[i] = from[2 * i + 1] ^ 128;
  }
}

// Each section of the depth is staged as a block of its own. Staged apart, a code's two bytes come
// to the same word, whatever the instruction set's order is.
void stage_whole_rows(const ByteMatrix& planes, uint8_t* staged) {
  constexpr int kRowBytes = kChunk * sizeof(int16_t);
  const int64_t rows = planes.rows / 2, depth = planes.columns;
  for (int64_t first = 0; first < depth; first += kSectionDepth, staged += section_bytes(rows)) {
    const int64_t size = depth - first < kSectionDepth ? depth - first : kSectionDepth;
    const int64_t chunks = (size + kChunk - 1) / kChunk;
    for (int64_t row = 0; row < rows; ++row) {
      const uint8_t *high = planes.data + row * depth + first, *low = high + rows * depth;
      uint8_t* to = staged + (row / kTileRows * chunks * kTileRows + row % kTileRows) * kRowBytes;
      for (int64_t at = 0; at < size; at += kChunk, to += kTileRows * kRowBytes) {
        alignas(64) uint8_t highs[kRowBytes] = {}, lows[kRowBytes] = {};
        stage_chunk(high + at, 128, highs, 0), stage_chunk(low + at, 0, lows, 0);
        JQ_UNROLL
        for (int i = 0; i < kRowBytes; i += sizeof(U32)) {
          store_as(to + i, (load_as<U32>(highs + i) << 8 & 0xff00ff00) |
                               (load_as<U32>(lows + i) & 0x00ff00ff));
        }
      }
    }
  }
}

void multiply_whole_rows(const BlockProduct& block) {
  const int rows = block.rows / 2, width = block.panel_count * kPanelColumns;
  int32_t *const high = block.sums, *const low = high + rows * kBlockColumns;
  alignas(64) int32_t sums[kBlockRows * kBlockColumns];
  BlockProduct section = block;
  section.rows = rows, section.sums = sums;
  for (int64_t first = 0; first < block.depth; first += kSectionDepth) {
    section.depth = block.depth - first < kSectionDepth ? block.depth - first : kSectionDepth;
    multiply(section);
    for (int row = 0; row < rows; ++row) {
      for (int at = row * kBlockColumns, end = at + width; at < end; at += kLanes) {
        const I32 sum = load(sums + at);
        store_as(high + at, (first > 0 ? load(high + at) : splat(0)) + (sum >> 8));
        store_as(low + at, (first > 0 ? load(low + at) : splat(0)) + (sum & 255));
      }
    }
    section.staged += section_bytes(rows), section.panels += kSectionDepth / kQuad * kLineBytes;
  }
}

}  // namespace jq::JQ_ISA
