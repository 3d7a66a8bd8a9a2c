// Takes one thread's blocks of raw sums to the result: zero points, bias, rescaling, activation.
//
// With `a` and `w` as the kernel multiplied them, and their zero points shifted to match,
//   sum (a - za) (w - zw) = sum a w - za * sum w - zw * sum (a - za).
#pragma once

#include "runtime/layer.h"

namespace jq {

class Finisher {
 public:
  // The kernel saw the input's codes plus `input_shift`.
  Finisher(const Layer& layer, int32_t input_shift) : layer_(layer), input_shift_(input_shift) {}

  // Starts on at most kTableSize columns, once their entries below are filled in.
  void start_strip(int64_t first_column, int columns);
  // Starts on at most kBlockRows rows.
  void start_rows(int64_t first_row, int rows);
  // Gives the sums of the rows' codes as uint8, where `needs_row_sums`.
  void set_row_sums(const int32_t* sums);
  // Ends the block that starts at this column of the strip.
  void finish(int column, int32_t* sums);

  bool needs_row_sums() const { return has_weight_zero_points_; }
  const int32_t* input_zero_points() const { return input_zero_points_; }

  static constexpr int kSlack = kMaxStep;
  alignas(64) int32_t column_sums[kTableSize + kSlack];
  alignas(64) int32_t weight_zero_points[kTableSize + kSlack];

 private:
  void prepare(int64_t row, int column, int columns);

  const Layer& layer_;
  const int32_t input_shift_;
  // One zero point for all rows is folded into the table. Others take a pass of their own.
  const bool folds_zero_point_ = layer_.operands.input_zero_point.element_count() == 1;
  bool has_weight_zero_points_ = false;
  int64_t first_column_ = 0, first_row_ = 0;
  int columns_ = 0, rows_ = 0;
  int64_t first_stage_ = 0, first_stage_rows_ = 0;

  struct {
    int64_t stage = -1;
    int begin = 0, end = 0;  // columns of the strip
    bool unusual = false;
    const FinishKernel* kernel = nullptr;
  } prepared_;
  int32_t input_zero_points_[kBlockRows + kSlack];
  int32_t row_terms_[2][kBlockRows] = {};
  float input_scales_[kBlockRows + kSlack] = {};
  ParameterTable parameters_;
  FieldTable fields_;
};

}  // namespace jq
