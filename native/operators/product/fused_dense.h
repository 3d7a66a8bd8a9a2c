// A matrix product or a convolution on the fused kernels, in a single call. Each thread lays out
// the weights of its strip for this processor, and gathers the rows of each cell. A depthwise
// convolution gains nothing from them, since it must first copy its input between margins.
#pragma once

#include <atomic>

#include "operators/product/fused_rows.h"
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
    const RowLayout layout(plan, kernel);
    FusedWork& work = plan.fused_work;
    work.job.choose_threads(threads, cycles_of(plan, kernel));
    const int64_t column_bytes = layout.patch_stride * kernel.weight_size;
    work.grid = Grid(
        1,
        {plan.batch_rows, std::min<int64_t>(kBlockRows, kRowBudget / column_bytes),
         kernel.tile_rows},
        {plan.columns, std::min<int64_t>(kTableSize, kWeightBudget / column_bytes), kBlockColumns},
        work.job);
    const int64_t columns = work.grid.max_columns();
    work.columns_at = work.job.reserve(FusedColumns::memory_size(columns));
    work.weights_at =
        work.job.reserve(columns / kernel.block_columns * block_bytes(kernel, layout.depth));
    work.panels_at = work.job.reserve(
        plan.format == WeightFormat::kHwio ? columns / kPanelColumns * plan.panel_bytes : 0);
    work.padded_at =
        work.job.reserve(layout.depth > plan.depth ? padded_panels_size(columns, layout.depth) : 0);
    work.codes_at = work.job.reserve(layout.memory_size(work.grid.max_rows()));
    work.staged_at = work.job.reserve(staging_bytes(kernel, layout.depth));
    work.offsets_at = work.job.reserve(layout.steps() * sizeof(int64_t));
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
        layout_(plan, kernel_),
        weights_(static_cast<const uint8_t*>(weights)),
        result_(static_cast<uint8_t*>(result)),
        scratch_(scratch),
        offsets_(reinterpret_cast<int64_t*>(scratch + work_.offsets_at)),
        rows_(plan, kernel_, layout_, input, scratch + work_.codes_at, offsets_),
        columns_(scratch + work_.columns_at, work_.grid.max_columns()) {}

  // Returns false if the kernels cannot rescale the cell's columns exactly.
  bool compute(const Cell& cell) {
    if (std::exchange(strip_, cell.strip) != cell.strip && !start_strip(cell)) return false;
    uint8_t* outputs[kBlockRows];
    const int64_t columns = plan_.columns;
    uint8_t* const first = result_ + cell.first_row * columns + cell.first_column;
    for (int row = 0; row < cell.rows; ++row) outputs[row] = first + row * columns;
    kernel_.multiply(
        {rows_.of(cell), outputs, cell.rows, offsets_, layout_.steps(), layout_.run_steps,
         scratch_ + work_.weights_at, block_bytes_, 0, cell.columns, scratch_ + work_.staged_at},
        columns_.stage);
    return true;
  }

  static const FusedProduct& kernel_of(const ProductPlan& plan) {
    return *plan.fused->product(plan.batch_rows, plan.depth);
  }

  bool start_strip(const Cell& cell) {
    PanelStrip strip = panels_of(plan_, weights_, cell, scratch_ + work_.panels_at);
    copy_column_sums(strip, columns_.weight_sums());
    if (layout_.depth > strip.depth)
      strip = pad_runs(strip, layout_.run_depth, layout_.padded_run, scratch_ + work_.padded_at);
    kernel_.pack(strip, scratch_ + work_.weights_at, block_bytes_);
    return columns_.prepare(plan_, cell.first_column, cell.columns);
  }

  const ProductPlan& plan_;
  const FusedWork& work_;
  const FusedProduct& kernel_;
  const RowLayout layout_;
  const uint8_t* const weights_;
  uint8_t *const result_, *const scratch_;
  int64_t* const offsets_;
  const int64_t block_bytes_ = block_bytes(kernel_, layout_.depth);
  FusedRows rows_;
  FusedColumns columns_;
  int64_t strip_ = -1;
};

}  // namespace jq
