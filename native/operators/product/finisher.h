// Takes one thread's blocks of raw sums to the result: zero points, bias, rescaling, activation.
//
// With `a` and `w` as the kernel multiplied them, and their zero points shifted to match,
//   sum (a - za) (w - zw) = sum a w - za * sum w - zw * sum (a - za).
#pragma once

#include "operators/product.h"

namespace jq {

// Finishing a sum takes about this long, which counts when a product chooses its threads.
constexpr double kFinishCycles = 0.5;

// Gathers zero points, and clamps them to the codes of their operand's dtype.
inline void gather_codes(const Parameter& from, bool is_signed, int64_t first, int count,
                         int32_t* to) {
  from.gather(first, count, to);
  const int32_t low = is_signed ? INT8_MIN : 0;
  for (int i = 0; i < count; ++i) to[i] = std::clamp(to[i], low, low + UINT8_MAX);
}

// Gathers the parameters of some columns of a row, but their offsets, into whole panels.
inline void gather_finish_parameters(const ProductPlan& plan, int64_t row, int64_t first_column,
                                     int columns, ParameterTable& table) {
  const int padded = round_up(columns, kPanelColumns);
  const auto fill = [&](int index, float value) {
    std::fill_n(table.column[index], padded, __builtin_bit_cast(int32_t, value));
  };
  const auto gather = [&](int index, const Parameter& view) {
    int32_t* to = table.column[index];
    view.gather(row * plan.columns + first_column, columns, to);
    std::fill(to + columns, to + padded, int32_t{to[0]});
  };
  float input_scale[1 + Broadcast::kOverrun];
  plan.input_scale.gather(row, 1, input_scale);
  fill(FinishKernel::kInputScale, input_scale[0]);
  fill(FinishKernel::kLow, plan.low);
  fill(FinishKernel::kHigh, plan.high);
  gather(FinishKernel::kBias, plan.bias);
  gather(FinishKernel::kWeightScale, plan.weight_scale);
  gather(FinishKernel::kScale, plan.scale);
  gather(FinishKernel::kZeroPoint, plan.zero_point);
}

class Finisher {
 public:
  static constexpr int kInputSize = 1;

  // The kernel saw the input's codes plus `input_shift`.
  Finisher(const ProductPlan& plan, void* result, int32_t input_shift)
      : plan_(plan), result_(static_cast<uint8_t*>(result)), input_shift_(input_shift) {}

  // Starts on at most kTableSize columns, once their entries below are filled in.
  void start_strip(int64_t first_column, int columns) {
    first_column_ = first_column;
    columns_ = columns;
    prepared_.stage = -1;
    int32_t any = 0;
    for (int i = 0; i < columns; ++i) any |= weight_zero_points[i];
    has_weight_zero_points_ = any != 0;
    std::fill_n(column_sums + columns, kPanelColumns, 0);
    std::fill_n(weight_zero_points + columns, kPanelColumns, 0);
  }

  // Starts on at most kBlockRows rows.
  void start_rows(int64_t first_row, int rows) {
    first_row_ = first_row;
    rows_ = rows;
    first_stage_ = first_row / plan_.rows_per_stage;
    first_stage_rows_ = (first_stage_ + 1) * plan_.rows_per_stage - first_row;
    gather_codes(plan_.input_zero_point, plan_.input_is_signed, first_row, rows,
                 input_zero_points_);
    if (!plan_.gives_codes) plan_.input_scale.gather(first_row, rows, input_scales_);
    for (int i = 0; !plan_.folds_zero_point && i < rows; ++i) {
      row_terms_[0][i] = -(input_zero_points_[i] + input_shift_);
    }
  }

  // Gives the sums of the rows' codes as uint8, where `needs_row_sums`.
  void set_row_sums(const int32_t* sums) {
    const int32_t shift = plan_.input_is_signed ? 128 : 0, depth = plan_.depth;
    for (int i = 0; i < rows_; ++i)
      row_terms_[1][i] = depth * (input_zero_points_[i] + shift) - sums[i];
  }

  // Ends the block that starts at this column of the strip.
  void finish(int column, int32_t* sums) {
    const int columns = std::min(kBlockColumns, columns_ - column);
    if (!plan_.folds_zero_point || has_weight_zero_points_) {
      plan_.kernels->correct(
          {{row_terms_[0], row_terms_[1]}, {column_sums + column, weight_zero_points + column}},
          rows_, columns, sums);
    }
    int64_t stage = first_stage_, stage_end = first_stage_rows_;
    for (int row = 0, rows; row < rows_; row += rows, ++stage, stage_end += plan_.rows_per_stage) {
      rows = std::min<int64_t>(stage_end, rows_) - row;
      if (stage != prepared_.stage || column < prepared_.begin || column >= prepared_.end) {
        // The rest of the strip is worth preparing only if no other rows will displace it.
        prepare(first_row_ + row, column, rows == rows_ ? columns_ - column : columns);
        prepared_.stage = stage;
      }
      const int64_t first = (first_row_ + row) * plan_.columns + first_column_ + column;
      prepared_.kernel->finish({sums + row * kBlockColumns, rows, columns,
                                result_ + first * plan_.item_size, plan_.columns, &fields_,
                                column - prepared_.begin, input_scales_ + row, prepared_.general});
    }
  }

  bool needs_row_sums() const { return has_weight_zero_points_; }
  const int32_t* input_zero_points() const { return input_zero_points_; }

  static constexpr int kSlack = kMaxStep;
  alignas(64) int32_t column_sums[kTableSize + kSlack];
  alignas(64) int32_t weight_zero_points[kTableSize + kSlack];

 private:
  void prepare(int64_t row, int column, int columns) {
    const int padded = round_up(columns, kPanelColumns);
    const uint32_t factor = plan_.folds_zero_point ? -(input_zero_points_[0] + input_shift_) : 0;
    for (int i = 0; i < padded; ++i) {
      parameters_.column[FinishKernel::kOffset][i] = factor * column_sums[column + i];
    }
    gather_finish_parameters(plan_, row, first_column_ + column, columns, parameters_);
    for (const FinishKernel* kernel : {plan_.quick_finish, plan_.finish}) {
      if (!(prepared_.kernel = kernel)) continue;
      prepared_.general = kernel->prepare(parameters_, padded, plan_.range, fields_);
      if (!prepared_.general) break;
    }
    prepared_.begin = column;
    prepared_.end = column + columns;
  }

  const ProductPlan& plan_;
  uint8_t* const result_;
  const int32_t input_shift_;
  bool has_weight_zero_points_ = false;
  int64_t first_column_ = 0, first_row_ = 0;
  int columns_ = 0, rows_ = 0;
  int64_t first_stage_ = 0, first_stage_rows_ = 0;

  struct {
    int64_t stage = -1;
    int begin = 0, end = 0;  // columns of the strip
    bool general = false;
    const FinishKernel* kernel = nullptr;
  } prepared_;
  int32_t input_zero_points_[kBlockRows + kSlack];
  int32_t row_terms_[2][kBlockRows] = {};
  float input_scales_[kBlockRows + kSlack] = {};
  ParameterTable parameters_;
  FieldTable fields_;
};

}  // namespace jq
