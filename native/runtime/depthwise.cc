// Depthwise convolutions, cell by cell, straight from the images.
#include "runtime/finisher.h"
#include "runtime/grid.h"
#include "runtime/parallel_for.h"
#include "runtime/pixel_table.h"
#include "runtime/scratch.h"

namespace jq {
namespace {

class DepthwiseWorker {
 public:
  DepthwiseWorker(const Layer& layer, const Grid& grid)
      : layer_(layer),
        finisher_(layer, 0),
        pixels_(layer.windows, layer.input_is_signed, layer.group_columns),
        weight_stride_(grid.max_columns()) {
    const auto [weights, pixels] =
        scratch(layer.depth * weight_stride_ * sizeof *weights_, pixels_.memory_size());
    weights_ = reinterpret_cast<int16_t*>(weights);
    pixels_.use_memory(pixels);
  }

  void compute(const Cell& cell) {
    if (cell.strip != strip_) start_strip(cell);
    finisher_.start_rows(batch_.first_row + cell.first_row, cell.rows);
    pixels_.point_at(batch_.images, cell.first_row, cell.rows, cell.first_column, cell.columns,
                     finisher_.input_zero_points());
    for (int column = 0; column < cell.columns; column += kBlockColumns) {
      const int columns = std::min(kBlockColumns, cell.columns - column);
      pixels_.for_each_run(column, columns, [&](int row, const WindowRun& run) {
        layer_.backend.product.depthwise(run, weights_ + column, weight_stride_,
                                         sums_ + row * kBlockColumns);
      });
      finisher_.finish(column, sums_);
    }
  }

 private:
  void start_strip(const Cell& cell) {
    strip_ = cell.strip;
    batch_ = layer_.batch(cell.matrix);
    const int columns = cell.columns;
    int32_t* __restrict zero_points = finisher_.weight_zero_points;
    int32_t* __restrict column_sums = finisher_.column_sums;
    layer_.weight_zero_points(batch_.first_row, cell.first_column, columns, zero_points);
    std::fill_n(column_sums, columns, 0);
    const uint8_t flip = layer_.weights_are_signed ? 128 : 0;
    const int64_t height = layer_.windows.height.window, width = layer_.windows.width.window;
    for (int64_t tap = 0; tap < layer_.depth; ++tap) {
      const uint8_t* __restrict from = batch_.weights + tap * layer_.columns + cell.first_column;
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

  const Layer& layer_;
  Finisher finisher_;
  PixelTable pixels_;
  const int64_t weight_stride_;
  int16_t* weights_;
  int64_t strip_ = -1;
  Batch batch_{};
  alignas(64) int32_t sums_[kBlockRows * kBlockColumns];
};

}  // namespace

void run_depthwise(ffi::ThreadPool& pool, const Layer& layer) {
  const double results = layer.operands.result.element_count();
  const int64_t threads = threads_for(pool, results * (0.5 + layer.depth / 16.0));
  const PixelTable limits(layer.windows, layer.input_is_signed, layer.group_columns);
  const Grid grid(layer.batches, {layer.batch_rows, limits.max_rows(), 1},
                  {layer.columns, limits.max_columns(), kBlockColumns}, threads);
  parallel_work(pool, threads, grid.count(), [&](Claims& claims) {
    DepthwiseWorker worker(layer, grid);
    claims.for_each([&](int64_t index) { worker.compute(grid[index]); });
  });
}

}  // namespace jq
