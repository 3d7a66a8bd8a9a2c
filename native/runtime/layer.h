// One checked call of a convolution. A matrix product is one whose images have a single pixel.
//
// All operands have one rank. The last four axes are NHWC for the input and the result, HWIO for
// plain weights, and (groups, panels, lines, 64) for packed ones. The axes before them broadcast,
// and the parameters broadcast to the result.
#pragma once

#include "runtime/broadcast.h"
#include "runtime/dispatch.h"
#include "runtime/window.h"

namespace jq {

// Bounds a thread's scratch memory. No deeper product of 8-bit types fits in an int32.
constexpr int64_t kMaxDepth = 1 << 17;

struct LayerOperands {
  ffi::AnyBuffer input, input_scale, input_zero_point, weights, weight_scale, weight_zero_point;
  ffi::AnyBuffer bias, scale, zero_point, result;
};

struct LayerOptions {
  WindowOptions windows;
  int64_t groups;
  bool packed;
  Rounding rounding;
  CodeRange range;
  float low, high;
};

// The rows of the result that share their weights, and whose images follow each other in memory.
struct Batch {
  int64_t first_row;
  const uint8_t* images;
  const uint8_t* weights;
};

struct Layer {
  // The result must not be empty.
  Layer(const Backend&, const LayerOperands&, const LayerOptions&);

  Batch batch(int64_t index) const;
  // Zero points, clamped to the codes of their operands' dtypes.
  void input_zero_points(int64_t first_row, int rows, int32_t* to) const;
  void weight_zero_points(int64_t row, int64_t first_column, int columns, int32_t* to) const;

  const Backend& backend;
  const LayerOperands& operands;
  const LayerOptions& options;
  const Windows windows;
  const FinishKernel *finish, *quick_finish = nullptr;
  bool input_is_signed, weights_are_signed, gives_codes, is_depthwise;
  int64_t columns, group_columns, group_channels, depth, panel_bytes;
  int64_t batches = 1, batch_rows = 1;
  int64_t rows_per_stage = 1;  // that many consecutive rows share the parameters of their end
  BroadcastView input_scale, input_zero_point;                             // by row
  BroadcastView weight_scale, weight_zero_point, bias, scale, zero_point;  // by element

 private:
  size_t batch_axes_;
};

// Their scratch memory is bounded for each thread, whatever the number of rows and columns.
void run_product(ffi::ThreadPool&, const Layer&);
void run_depthwise(ffi::ThreadPool&, const Layer&);

}  // namespace jq
