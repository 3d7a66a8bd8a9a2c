// Matrix products and convolutions, cell by cell. A cell's rows are staged at their whole depth, so
// that each sum is finished in one go and no int32 matrix is ever stored.
#include <cstring>

#include "runtime/finisher.h"
#include "runtime/grid.h"
#include "runtime/parallel_for.h"
#include "runtime/scratch.h"

namespace jq {
namespace {

// Bytes of staged rows and of a strip's weights: together, they should stay in the L2 cache.
constexpr int64_t kRowBudget = 192 << 10, kWeightBudget = 512 << 10;

class ProductWorker {
 public:
  ProductWorker(const Layer& layer, const ProductKernels& kernels, const Grid& grid)
      : layer_(layer),
        kernels_(kernels),
        finisher_(layer, 128 * (layer.input_is_signed - kernels.signed_rows)),
        patch_stride_(round_up(layer.depth + kPatchOverrun, kPatchOverrun)) {
    const Windows& windows = layer.windows;
    const bool is_pointwise = windows.height.is_pointwise() && windows.width.is_pointwise();
    const int64_t panels = layer.options.packed ? 0 : grid.max_columns() / kPanelColumns;
    const auto [staged, patches, packed] = scratch(
        grid.max_rows() * round_up(layer.depth, kChunk) * kernels.staged_width,
        is_pointwise ? 0 : grid.max_rows() * patch_stride_ + kChunk, panels * layer.panel_bytes);
    staged_ = staged;
    patches_ = is_pointwise ? nullptr : patches;
    packed_ = reinterpret_cast<int8_t*>(packed);
  }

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
      kernels_.multiply({staged_, cell.rows, panels_ + column / kPanelColumns * layer_.panel_bytes,
                         panel_count, layer_.panel_bytes, layer_.depth, sums_});
      finisher_.finish(column, sums_);
    }
  }

 private:
  void start_strip(const Cell& cell) {
    strip_ = cell.strip;
    batch_ = layer_.batch(cell.matrix / layer_.options.groups);
    group_ = cell.matrix % layer_.options.groups;
    const int64_t first = group_ * layer_.group_columns + cell.first_column;
    const uint8_t flip = layer_.weights_are_signed ? 0 : 128;
    if (layer_.options.packed) {
      const int64_t panel = group_ * divide_up(layer_.group_columns, kPanelColumns) +
                            cell.first_column / kPanelColumns;
      panels_ = reinterpret_cast<const int8_t*>(batch_.weights) + panel * layer_.panel_bytes;
    } else {
      kernels_.pack_panels(
          {batch_.weights + first, layer_.depth, cell.columns, layer_.columns, flip, nullptr},
          packed_, layer_.panel_bytes);
      panels_ = packed_;
    }
    for (int column = 0; column < cell.columns; column += kPanelColumns) {
      const int8_t* end = panels_ + (column / kPanelColumns + 1) * layer_.panel_bytes;
      std::memcpy(finisher_.column_sums + column, end - kLineBytes, kLineBytes);
    }
    layer_.weight_zero_points(batch_.first_row, first, cell.columns, finisher_.weight_zero_points);
    for (int i = 0; i < cell.columns; ++i) finisher_.weight_zero_points[i] -= flip;
    finisher_.start_strip(first, cell.columns);
  }

  void stage_rows(const Cell& cell) {
    staged_matrix_ = cell.matrix;
    staged_row_ = cell.first_row;
    finisher_.start_rows(batch_.first_row + cell.first_row, cell.rows);
    const Windows& windows = layer_.windows;
    const uint8_t* images = batch_.images + group_ * layer_.group_channels;
    const uint8_t flip = layer_.input_is_signed == kernels_.signed_rows ? 0 : 128;
    ByteMatrix rows = {patches_, cell.rows, layer_.depth, patch_stride_, flip, windows.end};
    if (patches_) {
      gather_patches(windows, images, layer_.group_channels, cell.first_row, cell.rows,
                     finisher_.input_zero_points(), patches_, patch_stride_);
      rows.end = patches_ + cell.rows * patch_stride_ + kChunk;
    } else {
      rows.data = images + cell.first_row * windows.channels;
      rows.stride = windows.channels;
    }
    kernels_.stage_rows(rows, staged_);
    if ((has_row_sums_ = finisher_.needs_row_sums())) {
      rows.flip = layer_.input_is_signed ? 128 : 0;
      kernels_.sum_rows(rows, sums_);
      finisher_.set_row_sums(sums_);
    }
  }

  const Layer& layer_;
  const ProductKernels& kernels_;
  Finisher finisher_;
  const int64_t patch_stride_;
  uint8_t *staged_, *patches_;
  int8_t* packed_;

  int64_t strip_ = -1, group_ = 0;
  Batch batch_{};
  const int8_t* panels_ = nullptr;
  int64_t staged_matrix_ = -1, staged_row_ = -1;
  bool has_row_sums_ = false;
  alignas(64) int32_t sums_[kBlockRows * kBlockColumns];
};

}  // namespace

void run_product(ffi::ThreadPool& pool, const Layer& layer) {
  const ProductKernels& kernels = layer.backend.product_for(layer.batch_rows, layer.depth);
  const int64_t matrices = layer.batches * layer.options.groups, depth = layer.depth + 1;
  // Reading the weights takes about as long as multiplying four rows by them with VNNI.
  const double column_cycles =
      layer.batch_rows * (0.5 + 1.0 * depth / kernels.products_per_cycle) + depth / 24.0;
  const int64_t threads = threads_for(pool, column_cycles * layer.batches * layer.columns);
  const int64_t max_rows = kRowBudget / (depth * kernels.staged_width);
  const int64_t max_columns = kWeightBudget / depth;
  const Grid grid(
      matrices, {layer.batch_rows, std::min<int64_t>(kBlockRows, max_rows), kernels.tile_rows},
      {layer.group_columns, std::min<int64_t>(kTableSize, max_columns), kBlockColumns}, threads);
  parallel_work(pool, threads, grid.count(), [&](Claims& claims) {
    ProductWorker worker(layer, kernels, grid);
    claims.for_each([&](int64_t index) { worker.compute(grid[index]); });
  });
}

}  // namespace jq
