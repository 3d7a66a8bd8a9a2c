// What the matrix and depthwise kernels offer. Data only, as in kernels/api.h.
//
// Weights are in the format "quad panels", the same on every processor. A panel holds 16 columns of
// int8. Each of its lines of 64 bytes has a quad, four consecutive depths, of each column. Zeros
// pad the depth to a multiple of 8, and one more line holds the 16 int32 sums of the columns.
#pragma once

#include "kernels/api.h"

namespace jq {

constexpr int kQuad = 4;
constexpr int kLineBytes = kPanelColumns * kQuad;
constexpr int kDepthMultiple = 8;
// Rows are staged in chunks of this many codes.
constexpr int kChunk = 64;

// A matrix of bytes, each of which is read xored with `flip`.
struct ByteMatrix {
  const uint8_t* data;
  int64_t rows, columns, stride;
  uint8_t flip;
  const uint8_t* end;  // of the memory that may be read
};

struct BlockProduct {
  const uint8_t* staged;
  int rows;  // at most kBlockRows
  const int8_t* panels;
  int panel_count;  // at most kBlockColumns / kPanelColumns
  int64_t panel_bytes;
  int64_t depth;
  int32_t* sums;  // of a whole block, since rows past `rows` may be written
};

// The product of centred codes and a matrix of weights. The sums lie as [block of
// columns][row][column]. Zeros pad each row of codes to a multiple of kDepthMultiple.
struct UnpackedProduct {
  const int16_t* codes;
  int rows;
  int64_t code_stride;
  ByteMatrix weights;
  bool is_signed;
  int32_t* sums;
};

// The part of each sum that zero points add: the dot product of a row's and a column's two terms.
struct Correction {
  const int32_t* row_terms[2];
  const int32_t* column_terms[2];
};

struct ProductKernels {
  int tile_rows;           // rows are staged in whole tiles
  int staged_width;        // bytes per staged code
  bool signed_rows;        // whether the staged codes are int8, or else uint8
  int products_per_cycle;  // roughly; it decides how many threads a call is worth

  void (*stage_rows)(const ByteMatrix&, uint8_t* staged);
  // Takes rows of int16 to rows of uint8, side by side: all the high bytes, with 128 added, and
  // then all the low ones. The matrix counts its columns in codes and its stride in bytes.
  void (*split_rows)(const ByteMatrix&, uint8_t* planes);
  void (*multiply)(const BlockProduct&);
  // Null unless codes are staged in 16 bits. These stand for `stage_rows` and `multiply` on split
  // rows, at half the work. The two rows of sums differ from theirs, but 256 times the first plus
  // the second is the sum of the whole codes. The planes are read up to a chunk past their end.
  void (*stage_whole_rows)(const ByteMatrix& planes, uint8_t* staged);
  void (*multiply_whole_rows)(const BlockProduct&);
  void (*multiply_unpacked)(const UnpackedProduct&);
  // Sums each row as uint8.
  void (*sum_rows)(const ByteMatrix&, int32_t* sums);
  void (*pack_panels)(const ByteMatrix&, int8_t* panels, int64_t panel_bytes);
  void (*correct)(const Correction&, int rows, int columns, int32_t* sums);
  // Weights are [tap][weight_stride], padded to whole panels.
  void (*depthwise)(const WindowRun&, const int16_t* weights, int64_t weight_stride, int32_t* sums);
};

}  // namespace jq
