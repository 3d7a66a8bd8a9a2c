// Products of a few rows and weights that came unpacked, which are read once, where they lie.
#pragma once

#include "operators/product/finisher.h"

namespace jq {

class FewRowsWorker {
 public:
  static constexpr int kMaxRows = 8;

  static bool serves(const ProductPlan& plan) {
    return plan.format == WeightFormat::kHwio && plan.groups == 1 && plan.batch_rows <= kMaxRows &&
           plan.columns >= kPanelColumns && plan.windows.height.is_pointwise() &&
           plan.windows.width.is_pointwise();
  }

  static void divide_work(ProductPlan& plan, int64_t threads) {
    constexpr double kProductsPerCycle = 16;
    const double sums = 1.0 * plan.batches * plan.batch_rows * plan.columns;
    plan.job.choose_threads(threads, sums * (kFinishCycles + plan.depth / kProductsPerCycle));
    // Each line of weights may be a page, and finding one takes long. So a strip is as wide as can
    // be.
    constexpr int64_t kMaxColumns = 4096;
    const int64_t share = divide_up(plan.columns, divide_up(plan.job.threads, plan.batches));
    Job uncut;
    plan.grid =
        Grid(plan.batches, {plan.batch_rows, kMaxRows, kMaxRows},
             {plan.columns, std::min(round_up(share, kBlockColumns), kMaxColumns), kBlockColumns},
             uncut);
    plan.job.count = uncut.count;
    plan.sums_at = plan.job.reserve(plan.batch_rows * plan.grid.max_columns() * sizeof(int32_t));
    plan.patch_stride = round_up(plan.depth, kDepthMultiple);
    plan.rows_at = plan.job.reserve(plan.batch_rows * plan.patch_stride * sizeof(int16_t));
  }

  FewRowsWorker(const ProductPlan& plan, const void* input, const void* weights, void* result,
                uint8_t* scratch)
      : plan_(plan),
        finisher_(plan, result, 0),
        input_(input),
        weights_(weights),
        centred_(reinterpret_cast<int16_t*>(scratch + plan.rows_at)),
        sums_(reinterpret_cast<int32_t*>(scratch + plan.sums_at)) {}

  void compute(const Cell& cell) {
    const int64_t first_row = cell.matrix * plan_.batch_rows;
    finisher_.start_rows(first_row, cell.rows);
    centre(plan_.images.locate(input_, cell.matrix), cell.rows);

    const uint8_t* weights = plan_.weights.locate(weights_, cell.matrix);
    plan_.kernels->multiply_unpacked({centred_,
                                      cell.rows,
                                      plan_.patch_stride,
                                      {weights + cell.first_column, plan_.depth, cell.columns,
                                       plan_.columns, 0, weights + plan_.depth * plan_.columns},
                                      plan_.weights_are_signed,
                                      sums_});
    for (int64_t first = 0; first < cell.columns; first += kTableSize) {
      const int64_t column = cell.first_column + first;
      const int columns = std::min<int64_t>(kTableSize, cell.columns - first);
      // The codes are centred, so their zero point needs no sums of columns.
      std::fill_n(finisher_.column_sums, columns, 0);
      gather_codes(plan_.weight_zero_point, plan_.weights_are_signed,
                   first_row * plan_.columns + column, columns, finisher_.weight_zero_points);
      finisher_.start_strip(column, columns);
      for (int at = 0; at < columns; at += kBlockColumns)
        finisher_.finish(at, sums_ + (first + at) * cell.rows);
    }
  }

 private:
  void centre(const uint8_t* codes, int rows) {
    const uint8_t flip = plan_.input_is_signed ? 128 : 0;
    const int64_t depth = plan_.depth;
    for (int row = 0; row < rows; ++row) {
      const uint8_t* __restrict from = codes + row * depth;
      int16_t* __restrict to = centred_ + row * plan_.patch_stride;
      const int16_t zero_point = finisher_.input_zero_points()[row] + flip;
      for (int64_t i = 0; i < depth; ++i) to[i] = (from[i] ^ flip) - zero_point;
      std::fill(to + depth, to + plan_.patch_stride, 0);
    }
    plan_.kernels->sum_rows({codes, rows, depth, depth, flip, nullptr}, sums_);
    finisher_.set_row_sums(sums_);
  }

  const ProductPlan& plan_;
  Finisher finisher_;
  const void *const input_, *const weights_;
  int16_t* const centred_;
  int32_t* const sums_;
};

}  // namespace jq
