// Fused kernels read codes where they lie, and take their sums to bytes in registers. They need
// weights and multipliers that were prepared for one instruction set. Data only, as in
// kernels/api.h.
//
// They read the codes as `FusedKernels::signed_codes` says, and up to kFusedOverread bytes past the
// last one that they need.
#pragma once

#include "kernels/api.h"

namespace jq {

constexpr int kFusedOverread = 64;
// A depthwise kernel also reads so many pixels past the end of a line.
constexpr int kDepthwiseOverread = 6;
// Each column has so many int32 fields. They lie as [panel][field][column of the panel].
constexpr int kColumnFields = 5;

// How sums become bytes.
struct ByteStage {
  Rounding rounding;
  bool has_small_sums;  // A biased sum beyond 2^24 cannot occur, or else saturates.
  int16_t zero_point;   // This and the bounds are uint8 codes: an int8 one has 128 added.
  uint8_t low, high;
  uint8_t flip;          // That uint8 code is xored with this.
  const uint8_t* table;  // Unless this is null, a product then looks it up here.
  const int32_t* fields;
};

// What a ByteStage is made from. The arrays have an entry for each column, in whole panels.
struct StageParameters {
  float input_scale, scale, zero_point, low, high;
  CodeRange range;
  Rounding rounding;  // It is neither kHalfAway nor kTowardZero.
  bool is_signed;     // of the result
  int64_t columns;
  int64_t reach;  // No sum of centred codes times weights has a greater magnitude.
  const float* weight_scales;
  const int32_t* biases;
  const int32_t* offsets;  // These take a sum of raw codes to that of the centred ones.
};

// A result row is the product of its codes and the weights, a step of `step_depth` codes at a time.
// The weights lie as [block][step][vector], and a vector has one step of `lanes` columns.
struct ProductRows {
  const uint8_t* const* inputs;
  uint8_t* const* outputs;
  int count;               // at most kBlockRows
  const int64_t* offsets;  // of each step's codes from the row's input
  int64_t steps;
  int64_t run_steps;  // The steps come in runs of so many, whose codes follow each other.
  const uint8_t* weights;
  int64_t block_bytes;
  int64_t first_column, end_column;  // The first is that of a block.
  uint8_t* scratch;
};

// Some columns of a matrix in quad panels, from the first column of a panel on.
struct PanelStrip {
  const int8_t* panels;
  int64_t panel_bytes, columns, depth;
};

struct FusedProduct {
  int lanes, step_depth, block_columns;
  int weight_size;       // in bytes
  int depth_multiple;    // Zero weights pad a block's depth to a multiple of this.
  int scratch_per_code;  // in bytes, for the padded depth and `depth_multiple` more
  int tile_rows;         // Whole tiles of any width make up so many rows.
  int products_per_cycle;
  void (*pack)(const PanelStrip&, uint8_t* packed, int64_t block_bytes);
  void (*multiply)(const ProductRows&, const ByteStage&);
};

// Square windows of one size and stride, over the channels from `first_channel` to `end_channel`.
struct DepthwiseLines {
  const uint8_t* input;  // channel 0 of the first window's first pixel
  uint8_t* output;
  int64_t input_pixel, input_line, output_pixel, output_line;  // strides, in bytes
  int64_t width, lines;                                        // of the result
  int64_t first_channel, end_channel;                          // The first is that of a panel.
  const uint8_t* weights;
};

// It gives `lines` lines of results from one pass, for a unit of so many channels.
struct FusedDepthwise {
  int channels, lines, unit_bytes;
  int steps;  // These are the multiplications of a unit for each pixel, roughly.
  // Lays out weights that lie as [tap][channel].
  void (*pack)(const int8_t* weights, int64_t channels, uint8_t* packed);
  void (*convolve)(const DepthwiseLines&, const ByteStage&);
};

// Rows of `size` bytes, each xored with `flip`. Nothing else is read or written.
struct RowCopy {
  const uint8_t* from;
  uint8_t* to;
  int64_t from_stride, to_stride, rows, size;
  uint8_t flip;
};

// `rows` and `columns` are the result's. The strides are in bytes.
struct Transposition {
  static constexpr int kLeastBytes = 16;  // of a row, and of a column
  const uint8_t* from;
  uint8_t* to;
  int64_t from_stride, to_stride, rows, columns;
};

struct FusedKernels {
  bool signed_codes;
  // Fills in all but the stage's `flip` and `table`. False if these kernels cannot do it exactly.
  bool (*prepare_stage)(const StageParameters&, ByteStage&, int32_t* fields);
  const FusedProduct* (*product)(int64_t rows, int64_t depth);
  // Null for a window that has no kernel.
  const FusedDepthwise* (*depthwise)(int64_t window, int64_t stride);
  void (*copy_rows)(const RowCopy&);
  // Makes `count` pixels from 2 to 4 planes of bytes, which are `stride` apart.
  void (*interleave)(const uint8_t* from, int64_t stride, int planes, int64_t count, uint8_t* to);
  void (*transpose)(const Transposition&, int item_size);  // of one or two bytes
};

}  // namespace jq
