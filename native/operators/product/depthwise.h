// Depthwise convolutions, cell by cell, straight from the images.
#pragma once

#include "operators/product/finisher.h"

namespace jq {

template <class Finish>
class DepthwiseWorker {
  static constexpr int kInputSize = Finish::kInputSize;

 public:
  static void divide_work(ProductPlan& plan, int64_t threads) {
    constexpr double kTapsPerCycle = 16;  // This is about one vector of 16-bit products.
    const double results = 1.0 * plan.batches * plan.batch_rows * plan.columns;
    plan.job.choose_threads(threads, results * (kFinishCycles + plan.depth / kTapsPerCycle));
    plan.pixels = PixelLayout(plan.windows, plan.input_is_signed, plan.group_columns, kInputSize);
    plan.grid = plan.pixels.cut(plan.batches, plan.batch_rows, plan.columns, plan.job);
    plan.weights_at = plan.job.reserve(plan.depth * plan.grid.max_columns() * sizeof(int16_t));
    plan.rows_at = plan.job.reserve(plan.pixels.memory_size());
  }

  DepthwiseWorker(const ProductPlan& plan, const void* input, const void* weights, void* result,
                  uint8_t* scratch)
      : plan_(plan),
        finisher_(plan, result, 0),
        pixels_(plan.pixels, input, scratch + plan.rows_at),
        input_(input),
        given_weights_(weights),
        weights_(reinterpret_cast<int16_t*>(scratch + plan.weights_at)) {}

  void compute(const Cell& cell) {
    if (cell.strip != strip_) start_strip(cell);
    finisher_.start_rows(cell.matrix * plan_.batch_rows + cell.first_row, cell.rows);
    Cell bytes = cell;
    bytes.first_column *= kInputSize, bytes.columns *= kInputSize;
    pixels_.point_at(images_, bytes, finisher_.input_zero_points());
    for (int column = 0; column < cell.columns; column += kBlockColumns) {
      pixels_.for_each_run(cell, column, [&](int row, WindowRun run) {
        run.is_wide = kInputSize > 1;
        plan_.kernels->depthwise(run, weights_ + column, weight_stride_,
                                 sums_ + row * kBlockColumns);
      });
      finisher_.finish(column, sums_);
    }
  }

 private:
  void start_strip(const Cell& cell) {
    strip_ = cell.strip;
    images_ = plan_.images.locate(input_, cell.matrix);
    const uint8_t* weights = plan_.weights.locate(given_weights_, cell.matrix);
    const int columns = cell.columns;
    int32_t* __restrict zero_points = finisher_.weight_zero_points;
    int32_t* __restrict column_sums = finisher_.column_sums;
    const int64_t first = cell.matrix * plan_.batch_rows * plan_.columns + cell.first_column;
    gather_codes(plan_.weight_zero_point, plan_.weights_are_signed, first, columns, zero_points);
    std::fill_n(column_sums, columns, 0);
    const uint8_t flip = plan_.weights_are_signed ? 128 : 0;
    const int64_t height = plan_.windows.height.window, width = plan_.windows.width.window;
    for (int64_t tap = 0; tap < plan_.depth; ++tap) {
      const uint8_t* __restrict from = weights + tap * plan_.columns + cell.first_column;
      // The pixel table lists a window column by column.
      const int64_t place = tap % width * height + tap / width;
      int16_t* __restrict to = weights_ + place * weight_stride_;
      for (int i = 0; i < columns; ++i) {
        to[i] = (from[i] ^ flip) - flip - zero_points[i];
        column_sums[i] += to[i];
      }
    }
    std::fill_n(zero_points, columns, 0);  // the weights are centred now
    finisher_.start_strip(cell.first_column, columns);
  }

  const ProductPlan& plan_;
  Finish finisher_;
  PixelTable pixels_;
  const void *const input_, *const given_weights_;
  int16_t* const weights_;
  const int64_t weight_stride_ = plan_.grid.max_columns();
  int64_t strip_ = -1;
  const uint8_t* images_ = nullptr;
  alignas(64) int32_t sums_[kBlockRows * kBlockColumns];
};

}  // namespace jq
