// Packs weights that came unpacked. jaxquant/ops/formats/quad_panels.py makes the same layout.
#include "product.h"

namespace jq::JQ_ISA {
namespace {

JQ_INLINE void pack_line(const uint8_t* __restrict from, int64_t stride, uint8_t flip,
                         int8_t* __restrict line, int32_t* __restrict sums) {
  using Bytes = int8_t __attribute__((vector_size(kPanelColumns)));
  int8_t rows[kQuad][kPanelColumns];
  JQ_UNROLL
  for (int i = 0; i < kQuad; ++i) {
    store_as(rows[i], load_as<Bytes>(from + i * stride) ^ static_cast<int8_t>(flip));
  }
  JQ_ROLLED
  for (int column = 0; column < kPanelColumns; ++column) {
    for (int i = 0; i < kQuad; ++i) line[column * kQuad + i] = rows[i][column];
    sums[column] +=
        static_cast<int16_t>(rows[0][column] + rows[1][column] + rows[2][column] + rows[3][column]);
  }
}

// Each row is on a page of its own, where the processor would not look ahead.
JQ_INLINE void prefetch_rows(const uint8_t* from, int64_t stride) {
  constexpr int kAhead = 4 * kQuad;
  for (int i = kAhead; i < kAhead + kQuad; ++i) prefetch<kToL2>(from, i * stride);
}

}  // namespace

void pack_panels(const ByteMatrix& shared, int8_t* panels, int64_t panel_bytes) {
  const ByteMatrix matrix = shared;
  const int64_t lines = panel_bytes / kLineBytes - 1;
  int32_t sums[kTableSize] = {};
  for (int64_t line = 0; line < lines; ++line) {
    const int64_t rows = matrix.rows - line * kQuad;
    int8_t* to = panels + line * kLineBytes;
    for (int64_t column = 0; column < matrix.columns; column += kPanelColumns, to += panel_bytes) {
      const int64_t first = line * kQuad * matrix.stride + column, width = matrix.columns - column;
      if (column % kLineBytes == 0) prefetch_rows(matrix.data + first, matrix.stride);
      if (rows >= kQuad && width >= kPanelColumns) {
        pack_line(matrix.data + first, matrix.stride, matrix.flip, to, sums + column);
        continue;
      }
      uint8_t padded[kQuad][kPanelColumns];
      __builtin_memset(padded, matrix.flip, sizeof padded);
      for (int i = 0; i < kQuad && i < rows; ++i) {
        copy_short(padded[i], matrix.data + first + i * matrix.stride,
                   width < kPanelColumns ? width : kPanelColumns);
      }
      pack_line(reinterpret_cast<uint8_t*>(padded), kPanelColumns, matrix.flip, to, sums + column);
    }
  }
  for (int64_t column = 0; column < matrix.columns; column += kPanelColumns) {
    __builtin_memcpy(panels + column / kPanelColumns * panel_bytes + lines * kLineBytes,
                     sums + column, kLineBytes);
  }
}

}  // namespace jq::JQ_ISA
