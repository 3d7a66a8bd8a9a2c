#include "runtime/finisher.h"

#include "runtime/sizes.h"

namespace jq {

void Finisher::start_strip(int64_t first_column, int columns) {
  first_column_ = first_column;
  columns_ = columns;
  prepared_.stage = -1;
  int32_t any = 0;
  for (int i = 0; i < columns; ++i) any |= weight_zero_points[i];
  has_weight_zero_points_ = any != 0;
  std::fill_n(column_sums + columns, kPanelColumns, 0);
  std::fill_n(weight_zero_points + columns, kPanelColumns, 0);
}

void Finisher::start_rows(int64_t first_row, int rows) {
  first_row_ = first_row;
  rows_ = rows;
  first_stage_ = first_row / layer_.rows_per_stage;
  first_stage_rows_ = (first_stage_ + 1) * layer_.rows_per_stage - first_row;
  layer_.input_zero_points(first_row, rows, input_zero_points_);
  if (!layer_.gives_codes) layer_.input_scale.gather(first_row, rows, input_scales_);
  for (int i = 0; !folds_zero_point_ && i < rows; ++i) {
    row_terms_[0][i] = -(input_zero_points_[i] + input_shift_);
  }
}

void Finisher::set_row_sums(const int32_t* sums) {
  const int32_t shift = layer_.input_is_signed ? 128 : 0, depth = layer_.depth;
  for (int i = 0; i < rows_; ++i)
    row_terms_[1][i] = depth * (input_zero_points_[i] + shift) - sums[i];
}

void Finisher::prepare(int64_t row, int column, int columns) {
  const int padded = round_up(columns, kPanelColumns);
  const auto fill = [&](int index, auto value) {
    std::fill_n(parameters_.column[index], padded, __builtin_bit_cast(int32_t, value));
  };
  const auto gather = [&](int index, const BroadcastView& view) {
    int32_t* to = parameters_.column[index];
    view.gather(row * layer_.columns + first_column_ + column, columns, to);
    std::fill(to + columns, to + padded, int32_t{to[0]});
  };
  const uint32_t factor = folds_zero_point_ ? -(input_zero_points_[0] + input_shift_) : 0;
  for (int i = 0; i < padded; ++i) {
    parameters_.column[FinishKernel::kOffset][i] = factor * column_sums[column + i];
  }
  float input_scale[1 + BroadcastView::kOverrun];
  layer_.input_scale.gather(row, 1, input_scale);
  fill(FinishKernel::kInputScale, input_scale[0]);
  fill(FinishKernel::kLow, layer_.options.low);
  fill(FinishKernel::kHigh, layer_.options.high);
  gather(FinishKernel::kBias, layer_.bias);
  gather(FinishKernel::kWeightScale, layer_.weight_scale);
  gather(FinishKernel::kScale, layer_.scale);
  gather(FinishKernel::kZeroPoint, layer_.zero_point);
  for (const FinishKernel* kernel : {layer_.quick_finish, layer_.finish}) {
    if (!(prepared_.kernel = kernel)) continue;
    prepared_.unusual = kernel->prepare(parameters_, padded, layer_.options.range, fields_);
    if (!prepared_.unusual) break;
  }
  prepared_.begin = column;
  prepared_.end = column + columns;
}

void Finisher::finish(int column, int32_t* sums) {
  const int columns = std::min(kBlockColumns, columns_ - column);
  if (!folds_zero_point_ || has_weight_zero_points_) {
    layer_.backend.product.correct(
        {{row_terms_[0], row_terms_[1]}, {column_sums + column, weight_zero_points + column}},
        rows_, columns, sums);
  }
  const ffi::AnyBuffer& result = layer_.operands.result;
  const int64_t item_size = ffi::ByteWidth(result.element_type());
  int64_t stage = first_stage_, stage_end = first_stage_rows_;
  for (int row = 0, rows; row < rows_; row += rows, ++stage, stage_end += layer_.rows_per_stage) {
    rows = std::min<int64_t>(stage_end, rows_) - row;
    if (stage != prepared_.stage || column < prepared_.begin || column >= prepared_.end) {
      // The rest of the strip is worth preparing only if no other rows will displace it.
      prepare(first_row_ + row, column, rows == rows_ ? columns_ - column : columns);
      prepared_.stage = stage;
    }
    const int64_t first = (first_row_ + row) * layer_.columns + first_column_ + column;
    prepared_.kernel->finish({sums + row * kBlockColumns, rows, columns,
                              static_cast<uint8_t*>(result.untyped_data()) + first * item_size,
                              layer_.columns, &fields_, column - prepared_.begin,
                              input_scales_ + row, prepared_.unusual});
  }
}

}  // namespace jq
