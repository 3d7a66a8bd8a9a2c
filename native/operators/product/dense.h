// Matrix products and convolutions, cell by cell. A cell's rows are staged at their whole depth, so
// that each sum is finished in one go and no int32 matrix is ever stored.
#pragma once

#include <numeric>

#include "operators/product/finisher.h"
#include "operators/product/panels.h"

namespace jq {

// A row of int16 has two rows of sums: those of its high bytes and of its low ones. Weights of
// int16 are split likewise, and each half is multiplied in turn.
template <class Finish>
class DenseWorker {
  static constexpr int kPlanes = Finish::kInputSize;

 public:
  static void divide_work(ProductPlan& plan, int64_t threads) {
    // Together, so many bytes of staged rows and of a strip's weights stay in the L2 cache.
    constexpr int64_t kRowBudget = 192 << 10, kWeightBudget = 512 << 10;
    // Reading the weights takes about as long as multiplying four rows by them with VNNI.
    constexpr double kWeightsPerCycle = 24;
    const ProductKernels& kernels = *plan.kernels;
    const int64_t depth = plan.depth + 1;
    const int passes = plan.has_whole_codes ? 1 : kPlanes;
    const double sum_cycles = kPlanes * kFinishCycles +
                              1.0 * passes * plan.weight_size * depth / kernels.products_per_cycle;
    const double column_cycles = plan.batch_rows * sum_cycles + depth / kWeightsPerCycle;
    plan.job.choose_threads(threads, column_cycles * plan.batches * plan.columns);
    const int64_t rows = std::min<int64_t>(kBlockRows / kPlanes,
                                           kRowBudget / (passes * depth * kernels.staged_width));
    const int64_t columns =
        std::min<int64_t>(kTableSize, kWeightBudget / (depth * plan.weight_size));
    plan.grid =
        Grid(plan.batches * plan.groups,
             {plan.batch_rows, rows, kernels.tile_rows / std::gcd(kernels.tile_rows, passes)},
             {plan.group_columns, columns, kBlockColumns}, plan.job);

    const int64_t max_rows = plan.grid.max_rows(), panels = plan.grid.max_columns() / kPanelColumns;
    const bool is_pointwise =
        plan.windows.height.is_pointwise() && plan.windows.width.is_pointwise();
    plan.patch_stride =
        is_pointwise ? 0 : round_up(kPlanes * plan.depth + kPatchOverrun, kPatchOverrun);
    plan.planes_at = plan.job.reserve(kPlanes > 1 ? kPlanes * max_rows * plan.depth + kChunk : 0);
    plan.rows_at = plan.job.reserve(round_up(passes * max_rows, kernels.tile_rows) *
                                    round_up(plan.depth, kChunk) * kernels.staged_width);
    plan.patches_at = plan.job.reserve(is_pointwise ? 0 : max_rows * plan.patch_stride + kChunk);
    const int64_t strip_bytes = plan.weight_size * panels * plan.panel_bytes;
    plan.weights_at = plan.job.reserve(plan.format == WeightFormat::kHwio ? strip_bytes : 0);
    plan.weight_planes_at = plan.job.reserve(plan.weight_size > 1 ? strip_bytes : 0);
  }

  DenseWorker(const ProductPlan& plan, const void* input, const void* weights, void* result,
              uint8_t* scratch)
      : plan_(plan),
        kernels_(*plan.kernels),
        finisher_(plan, result, 128 * (plan.input_is_signed - kernels_.signed_rows)),
        input_(static_cast<const uint8_t*>(input)),
        given_weights_(weights),
        scratch_(scratch) {}

  void compute(const Cell& cell) {
    if (cell.strip != strip_) start_strip(cell);
    const bool needs_row_sums = finisher_.needs_row_sums();
    if (cell.matrix != staged_matrix_ || cell.first_row != staged_row_ ||
        needs_row_sums > has_row_sums_) {
      stage_rows(cell);
    }
    for (int column = 0; column < cell.columns; column += kBlockColumns) {
      const int panel_count =
          divide_up(std::min(kBlockColumns, cell.columns - column), kPanelColumns);
      const auto multiply = [&](const int8_t* panels, int32_t* sums) {
        (plan_.has_whole_codes ? kernels_.multiply_whole_rows : kernels_.multiply)(
            {scratch_ + plan_.rows_at, kPlanes * cell.rows,
             panels + column / kPanelColumns * plan_.panel_bytes, panel_count, plan_.panel_bytes,
             plan_.depth, sums});
      };
      multiply(panels_, sums_);
      if (kPlanes > 1 && upper_panels_) multiply(upper_panels_, sums_ + kBlockRows * kBlockColumns);
      finisher_.finish(column, sums_);
    }
  }

 private:
  void start_strip(const Cell& cell) {
    strip_ = cell.strip;
    const int64_t batch = cell.matrix / plan_.groups;
    first_row_ = batch * plan_.batch_rows;
    images_ = plan_.images.locate(input_, batch);
    const uint8_t* weights = plan_.weights.locate(given_weights_, batch);
    group_ = cell.matrix % plan_.groups;
    const int64_t first = group_ * plan_.group_columns + cell.first_column;
    if constexpr (kPlanes > 1) {
      if (plan_.weight_size > 1) return start_wide_strip(weights, first, cell.columns);
    }
    const PanelStrip strip = panels_of(plan_, weights, cell, scratch_ + plan_.weights_at);
    panels_ = strip.panels;
    copy_column_sums(strip, finisher_.column_sums);
    gather_codes(plan_.weight_zero_point, plan_.weights_are_signed,
                 first_row_ * plan_.columns + first, cell.columns, finisher_.weight_zero_points);
    for (int i = 0; !plan_.weights_are_signed && i < cell.columns; ++i)
      finisher_.weight_zero_points[i] -= 128;
    finisher_.start_strip(first, cell.columns);
  }

  // Such weights are symmetric. Their low bytes are packed less 128, which a zero point makes good.
  void start_wide_strip(const uint8_t* weights, int64_t first, int columns) {
    uint8_t* planes = scratch_ + plan_.weight_planes_at;
    kernels_.split_rows({weights + 2 * first, plan_.depth, columns, 2 * plan_.columns, 0, nullptr},
                        planes);
    const auto pack = [&](int plane, int32_t* column_sums) {
      auto* packed = reinterpret_cast<int8_t*>(scratch_ + plan_.weights_at) +
                     plane * divide_up(columns, kPanelColumns) * plan_.panel_bytes;
      kernels_.pack_panels(
          {planes + plane * plan_.depth * columns, plan_.depth, columns, columns, 128, nullptr},
          packed, plan_.panel_bytes);
      copy_column_sums({packed, plan_.panel_bytes, columns, plan_.depth}, column_sums);
      return packed;
    };
    upper_panels_ = pack(0, finisher_.upper_column_sums), panels_ = pack(1, finisher_.column_sums);
    std::fill_n(finisher_.weight_zero_points, columns, -128);
    finisher_.start_strip(first, columns);
  }

  void stage_rows(const Cell& cell) {
    staged_matrix_ = cell.matrix;
    staged_row_ = cell.first_row;
    finisher_.start_rows(first_row_ + cell.first_row, cell.rows);
    const Windows& windows = plan_.windows;
    const uint8_t* images = images_ + group_ * plan_.group_channels * kPlanes;
    const uint8_t flip = plan_.input_is_signed == kernels_.signed_rows ? 0 : 128;
    ByteMatrix rows = {nullptr,          cell.rows, plan_.depth,
                       windows.channels, flip,      input_ + windows.bytes};
    if (const int64_t stride = plan_.patch_stride; stride > 0) {
      uint8_t* patches = scratch_ + plan_.patches_at;
      gather_patches(windows, images, rows.end, plan_.group_channels * kPlanes, cell.first_row,
                     cell.rows, finisher_.input_zero_points(), patches, stride);
      rows = {patches, cell.rows, plan_.depth, stride, flip, patches + cell.rows * stride + kChunk};
    } else {
      rows.data = images + cell.first_row * windows.channels;
    }
    if constexpr (kPlanes > 1) {
      uint8_t* planes = scratch_ + plan_.planes_at;
      kernels_.split_rows(rows, planes);
      rows = {planes,
              kPlanes * cell.rows,
              plan_.depth,
              plan_.depth,
              static_cast<uint8_t>(flip ^ 128),
              planes + kPlanes * cell.rows * plan_.depth + kChunk};
    }
    (plan_.has_whole_codes ? kernels_.stage_whole_rows : kernels_.stage_rows)(
        rows, scratch_ + plan_.rows_at);
    if ((has_row_sums_ = finisher_.needs_row_sums())) {
      rows.flip = plan_.input_is_signed && kPlanes == 1 ? 128 : 0;
      kernels_.sum_rows(rows, sums_);
      finisher_.set_row_sums(sums_);
    }
  }

  const ProductPlan& plan_;
  const ProductKernels& kernels_;
  Finish finisher_;
  const uint8_t* const input_;
  const void* const given_weights_;
  uint8_t* const scratch_;

  int64_t strip_ = -1, group_ = 0, first_row_ = 0;
  const uint8_t* images_ = nullptr;
  const int8_t *panels_ = nullptr, *upper_panels_ = nullptr;
  int64_t staged_matrix_ = -1, staged_row_ = -1;
  bool has_row_sums_ = false;
  alignas(64) int32_t sums_[kPlanes * kBlockRows * kBlockColumns];
};

}  // namespace jq
