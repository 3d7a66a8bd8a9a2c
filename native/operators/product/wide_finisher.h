// A Finisher for an input of int16, whose zero point is 0.
//
// A dense block has the sums of the rows' high bytes, and then those of their low bytes. A
// depthwise one has the sums of whole codes. Weights of int16 give such a block for their low
// bytes, and kBlockRows further on another for their high ones.
#pragma once

#include "operators/product/finisher.h"

namespace jq {

class WideFinisher {
 public:
  static constexpr int kInputSize = 2;

  // Unless it took whole codes, the kernel saw each high byte plus `input_shift`, and each low one
  // plus that less 128.
  WideFinisher(const ProductPlan& plan, void* result, int32_t input_shift)
      : plan_(plan),
        result_(static_cast<uint8_t*>(result)),
        code_shift_(plan.has_whole_codes ? 0 : 257 * input_shift - 128) {}

  void start_strip(int64_t first_column, int columns) {
    first_column_ = first_column, columns_ = columns, stage_ = -1;
    has_weight_zero_points_ =
        std::count(weight_zero_points, weight_zero_points + columns, 0) < columns;
    std::fill_n(column_sums + columns, kPanelColumns, 0);
    std::fill_n(weight_zero_points + columns, kPanelColumns, 0);
  }

  void start_rows(int64_t first_row, int rows) {
    first_row_ = first_row, rows_ = rows;
    plan_.input_scale.gather(first_row, rows, input_scales_);
  }

  void set_row_sums(const int32_t* sums) {
    for (int i = 0; i < rows_; ++i)
      row_sums_[i] = 256.0 * (sums[i] - 128 * plan_.depth) + sums[rows_ + i];
  }

  void finish(int column, const int32_t* sums) {
    for (int row = 0, rows; row < rows_; row += rows) {
      const int64_t at = first_row_ + row, stage = at / plan_.rows_per_stage;
      rows = std::min<int64_t>((stage + 1) * plan_.rows_per_stage - at, rows_ - row);
      if (std::exchange(stage_, stage) != stage) prepare(at);
      const int32_t* first = sums + row * kBlockColumns;
      plan_.wide_finish->finish(
          {plan_.is_depthwise ? nullptr : first,
           plan_.is_depthwise ? first : first + rows_ * kBlockColumns,
           plan_.weight_size > 1 ? first + kBlockRows * kBlockColumns : nullptr,
           has_weight_zero_points_ ? row_sums_ + row : nullptr, rows,
           std::min(kBlockColumns, columns_ - column),
           result_ + (at * plan_.columns + first_column_ + column) * plan_.item_size, plan_.columns,
           &fields_, column, input_scales_ + row});
    }
  }

  bool needs_row_sums() const { return has_weight_zero_points_; }
  const int32_t* input_zero_points() const { return zeros_; }

  alignas(64) int32_t column_sums[kTableSize + kMaxStep];
  alignas(64) int32_t upper_column_sums[kTableSize + kMaxStep];  // of the weights' high bytes
  alignas(64) int32_t weight_zero_points[kTableSize + kMaxStep];

 private:
  void prepare(int64_t row) {
    const int padded = round_up(columns_, kPanelColumns);
    gather_finish_parameters(plan_, row, first_column_, columns_, parameters_);
    int32_t high[kTableSize + kMaxStep] = {};
    plan_.bias_high.gather(row * plan_.columns + first_column_, columns_, high);
    for (int i = 0; i < padded; ++i) {
      const double bias = 0x1p32 * high[i] + parameters_.column[FinishKernel::kBias][i];
      const double upper = plan_.weight_size > 1 ? 256.0 * upper_column_sums[i] : 0;
      fields_.offset[i] = bias - code_shift_ * (upper + column_sums[i]);
      fields_.weight_zero_point[i] = weight_zero_points[i];
    }
    plan_.wide_finish->prepare(parameters_, padded, plan_.range, fields_);
  }

  const ProductPlan& plan_;
  uint8_t* const result_;
  const double code_shift_;
  bool has_weight_zero_points_ = false;
  int64_t first_column_ = 0, first_row_ = 0, stage_ = -1;
  int columns_ = 0, rows_ = 0;
  const int32_t zeros_[kBlockRows] = {};
  float input_scales_[kBlockRows + kMaxStep] = {};
  double row_sums_[kBlockRows] = {};
  ParameterTable parameters_;
  WideColumns fields_;
};

}  // namespace jq
