// A matrix product or a convolution on the fused kernels, in a single call. Each thread lays out
// the weights of its strip for this processor, and gathers the rows of each cell. A depthwise
// convolution gains nothing from them, since it must first copy its input between margins.
#pragma once

#include <atomic>

#include "operators/product/fused_columns.h"
#include "operators/product/panels.h"

namespace jq {

class FusedDenseWorker {
 public:
  static void divide_work(ProductPlan& plan, int64_t threads) {
    // With fewer rows, laying out the weights takes longer than the fused kernels save.
    constexpr int64_t kLeastRows = 24, kMaxDepth = 1 << 13;
    // Together, so many bytes of rows and of a strip's weights stay in the L2 cache.
    constexpr int64_t kRowBudget = 128 << 10, kWeightBudget = 256 << 10;
    if (plan.groups > 1 || plan.batch_rows < kLeastRows || plan.depth > kMaxDepth) return;
    const FusedProduct& kernel = kernel_of(plan);
    FusedWork& work = plan.fused_work;
    work.job.choose_threads(threads, cycles_of(plan, kernel));
    const int64_t column_bytes = row_stride(plan) * kernel.weight_size;
    work.grid = Grid(
        1,
        {plan.batch_rows, std::min<int64_t>(kBlockRows, kRowBudget / column_bytes),
         kernel.tile_rows},
        {plan.columns, std::min<int64_t>(kTableSize, kWeightBudget / column_bytes), kBlockColumns},
        work.job);
    const int64_t columns = work.grid.max_columns();
    work.columns_at = work.job.reserve(FusedColumns::memory_size(columns));
    work.weights_at =
        work.job.reserve(columns / kernel.block_columns * block_bytes(kernel, plan.depth));
    work.panels_at = work.job.reserve(
        plan.format == WeightFormat::kHwio ? columns / kPanelColumns * plan.panel_bytes : 0);
    work.codes_at = work.job.reserve(work.grid.max_rows() * row_stride(plan) + kFusedOverread);
    work.staged_at = work.job.reserve(staging_bytes(kernel, plan.depth));
    work.offsets_at = work.job.reserve(divide_up(plan.depth, kernel.step_depth) * sizeof(int64_t));
  }

  // Returns false, with the result unfinished, unless the kernels can compute it exactly.
  static bool run(const ProductPlan& plan, Executor& executor, const void* input,
                  const void* weights, void* result) {
    if (!has_centred_weights(plan)) return false;
    std::atomic<bool> is_exact{true};
    plan.fused_work.job.run(executor, [&](Claims& claims, uint8_t* scratch) {
      FusedDenseWorker worker(plan, input, weights, result, scratch);
      claims.for_each([&](int64_t index) {
        if (is_exact && !worker.compute(plan.fused_work.grid[index])) is_exact = false;
      });
    });
    fused_products.fetch_add(is_exact, std::memory_order_relaxed);
    return is_exact;
  }

 private:
  FusedDenseWorker(const ProductPlan& plan, const void* input, const void* weights, void* result,
                   uint8_t* scratch)
      : plan_(plan),
        work_(plan.fused_work),
        kernel_(kernel_of(plan)),
        input_(static_cast<const uint8_t*>(input)),
        weights_(static_cast<const uint8_t*>(weights)),
        result_(static_cast<uint8_t*>(result)),
        scratch_(scratch),
        columns_(scratch + work_.columns_at, work_.grid.max_columns()) {
    for (int64_t step = 0; step < steps_; ++step) offsets_[step] = step * kernel_.step_depth;
    std::fill_n(padding_, kBlockRows, padding_code(plan));
  }

  // Returns false if the kernels cannot rescale the cell's columns exactly.
  bool compute(const Cell& cell) {
    if (std::exchange(strip_, cell.strip) != cell.strip && !start_strip(cell)) return false;
    const uint8_t* inputs[kBlockRows];
    uint8_t* outputs[kBlockRows];
    const auto [codes, stride] = rows_of(cell);
    for (int row = 0; row < cell.rows; ++row) {
      inputs[row] = codes + row * stride;
      outputs[row] = result_ + (cell.first_row + row) * plan_.columns + cell.first_column;
    }
    kernel_.multiply(
        {inputs, outputs, cell.rows, offsets_, steps_, steps_, scratch_ + work_.weights_at,
         block_bytes(kernel_, plan_.depth), 0, cell.columns, scratch_ + work_.staged_at},
        columns_.stage);
    return true;
  }

  static const FusedProduct& kernel_of(const ProductPlan& plan) {
    return *plan.fused->product(plan.batch_rows, plan.depth);
  }
  static int64_t row_stride(const ProductPlan& plan) {
    return round_up(plan.depth + kPatchOverrun, kPatchOverrun);
  }

  bool start_strip(const Cell& cell) {
    const PanelStrip strip = panels_of(plan_, weights_, cell, scratch_ + work_.panels_at);
    kernel_.pack(strip, scratch_ + work_.weights_at, block_bytes(kernel_, plan_.depth));
    copy_column_sums(strip, columns_.weight_sums());
    return columns_.prepare(plan_, cell.first_column, cell.columns);
  }

  // Returns the first row's codes as the kernels read them, and the stride of the rows.
  std::pair<const uint8_t*, int64_t> rows_of(const Cell& cell) const {
    const Windows& windows = plan_.windows;
    uint8_t* const copied = scratch_ + work_.codes_at;
    const uint8_t flip = plan_.input_is_signed == plan_.fused->signed_codes ? 0 : 128;
    if (!windows.height.is_pointwise() || !windows.width.is_pointwise()) {
      const int64_t stride = row_stride(plan_);
      gather_patches(windows, input_, input_ + windows.bytes, windows.channels, cell.first_row,
                     cell.rows, padding_, copied, stride);
      // In whole registers, no byte is flipped twice.
      if (flip)
        plan_.fused->copy_rows(
            {copied, copied, 0, 0, 1, round_up(cell.rows * stride, kFusedOverread), flip});
      return {copied, stride};
    }
    const int64_t first = cell.first_row * plan_.depth, size = cell.rows * plan_.depth;
    if (!flip && first + size + kFusedOverread <= windows.bytes)
      return {input_ + first, plan_.depth};
    plan_.fused->copy_rows({input_ + first, copied, 0, 0, 1, size, flip});
    return {copied, plan_.depth};
  }

  const ProductPlan& plan_;
  const FusedWork& work_;
  const FusedProduct& kernel_;
  const uint8_t *const input_, *const weights_;
  uint8_t *const result_, *const scratch_;
  const int64_t steps_ = divide_up(plan_.depth, kernel_.step_depth);
  int64_t* const offsets_ = reinterpret_cast<int64_t*>(scratch_ + work_.offsets_at);
  FusedColumns columns_;
  int64_t strip_ = -1;
  int32_t padding_[kBlockRows];
};

}  // namespace jq
