// Pools bytes. Int32 results are sums, to which padding adds nothing, and others are maxima.
#pragma once

#include "operators/sum.h"
#include "runtime/grid.h"
#include "runtime/pixel_table.h"

namespace jq {

struct PoolPlan {
  decltype(Kernels::pool) kernel;
  Combine how;
  PixelLayout layout;
  Grid grid = {};
  Job job = {};
  int32_t padding[kBlockRows] = {};

  void run(Executor& executor, const void* images, void* result) const {
    const int64_t channels = layout.windows.channels, item_size = how == Combine::kSum ? 4 : 1;
    job.run(executor, [&](Claims& claims, uint8_t* scratch) {
      PixelTable pixels(layout, images, scratch);
      claims.for_each([&](int64_t index) {
        const Cell cell = grid[index];
        pixels.point_at(static_cast<const uint8_t*>(images), cell, padding);
        for (int column = 0; column < cell.columns; column += kBlockColumns) {
          pixels.for_each_run(cell, column, [&](int row, const WindowRun& run) {
            const int64_t first = (cell.first_row + row) * channels + cell.first_column + column;
            kernel(run, how, static_cast<uint8_t*>(result) + first * item_size, channels);
          });
        }
      });
    });
  }
};

inline PoolPlan prepare_pool(const Kernels& kernels, int64_t threads, Spec images, Spec result,
                             const WindowOptions& options) {
  // A cycle combines about so many bytes, and storing a result costs as much as so many taps.
  constexpr double kBytesPerCycle = 48, kTapsPerResult = 4;
  const bool is_signed = is_signed_byte(images), sums = result.type == kInt;
  if (!sums) require_type(result, images.type, "the result");
  const Windows windows(images, result, options);
  require_same_images(images, result);
  require(windows.taps() <= kMaxSummands, "the window is too large");

  PoolPlan plan = {kernels.pool, sums ? Combine::kSum : Combine::kMax, {windows, is_signed}};
  if (is_signed && !sums) std::fill_n(plan.padding, kBlockRows, INT8_MIN);
  plan.job.choose_threads(threads,
                          result.bytes() * (kTapsPerResult + windows.taps()) / kBytesPerCycle);
  plan.grid = plan.layout.cut(1, result.size() / windows.channels, windows.channels, plan.job);
  plan.job.reserve(plan.layout.memory_size());
  return plan;
}

}  // namespace jq
