// Prepares the input of the fused kernels for a single call of a matmul or a convolution. A row is
// the input of one output pixel, and a line is one horizontal line of its window.
#pragma once

#include "operators/product/fused_columns.h"

namespace jq {

// A kernel reads a row as one or more contiguous runs of codes, in steps of `step_depth` codes.
// Most windows that overlap horizontally share one copy of the input, and each of their lines is
// then a run. Any other window is copied whole, as one run.
struct RowLayout {
  RowLayout(const ProductPlan& plan, const FusedProduct& kernel)
      : shares_lines(should_share_lines(plan, kernel)),
        runs(shares_lines ? plan.windows.height.window : 1),
        run_depth(plan.depth / runs),
        run_steps(divide_up(run_depth, kernel.step_depth)),
        padded_run(run_steps * kernel.step_depth),
        depth(runs > 1 ? runs * padded_run : plan.depth),
        patch_stride(round_up(plan.depth + kPatchOverrun, kPatchOverrun)) {}

  int64_t steps() const { return runs * run_steps; }
  // Shared lines never take more memory than a separate copy of each window would.
  int64_t memory_size(int64_t rows) const { return rows * patch_stride + kFusedOverread; }

  const bool shares_lines;
  const int64_t runs, run_depth, run_steps, padded_run;
  const int64_t depth;  // If there are several runs, this includes their padding.
  const int64_t patch_stride;

 private:
  static bool should_share_lines(const ProductPlan& plan, const FusedProduct& kernel) {
    const WindowAxis width = plan.windows.width;
    if (width.dilation > 1 || width.stride >= width.window) return false;
    const int64_t line = width.window * plan.windows.channels;
    const int64_t padded = round_up(line, kernel.step_depth);
    // A line is padded to whole steps with zero weights. That pays only if it adds at most a third
    // to the work, and there are enough rows to amortize the copy of the weights.
    return padded == line ||
           (3 * padded <= 4 * line && plan.batch_rows >= plan.depth * plan.columns);
  }
};

// Gathers the rows of one cell at a time into `codes`. The constructor fills `offsets` with the
// distance of each step from the start of its row.
class FusedRows {
 public:
  FusedRows(const ProductPlan& plan, const FusedProduct& kernel, const RowLayout& layout,
            const void* input, uint8_t* codes, int64_t* offsets)
      : windows_(plan.windows),
        layout_(layout),
        copy_rows_(plan.fused->copy_rows),
        input_(static_cast<const uint8_t*>(input)),
        codes_(codes),
        flip_(plan.input_is_signed == plan.fused->signed_codes ? 0 : 128),
        padding_(padding_code(plan)),
        line_stride_(plan.fused_work.grid.max_rows() * layout.run_depth) {
    for (int64_t run = 0; run < layout.runs; ++run) {
      for (int64_t step = 0; step < layout.run_steps; ++step)
        *offsets++ = run * line_stride_ + step * kernel.step_depth;
    }
  }

  // Returns where each of the cell's rows starts.
  const uint8_t* const* of(const Cell& cell) {
    if (std::exchange(first_row_, cell.first_row) == cell.first_row) return starts_;
    if (layout_.shares_lines) {
      copy_lines(cell);
    } else if (windows_.height.is_pointwise() && windows_.width.is_pointwise()) {
      find_pixels(cell);
    } else {
      copy_patches(cell);
    }
    return starts_;
  }

 private:
  void point_at(const uint8_t* codes, int64_t stride, int first, int count) {
    for (int row = 0; row < count; ++row) starts_[first + row] = codes + row * stride;
  }

  void find_pixels(const Cell& cell) {
    const int64_t depth = layout_.depth, first = cell.first_row * depth, size = cell.rows * depth;
    const bool is_readable = !flip_ && first + size + kFusedOverread <= windows_.bytes;
    if (!is_readable) copy_rows_({input_ + first, codes_, 0, 0, 1, size, flip_});
    point_at(is_readable ? input_ + first : codes_, depth, 0, cell.rows);
  }

  void copy_patches(const Cell& cell) {
    const int64_t stride = layout_.patch_stride;
    int32_t padding[kBlockRows];
    std::fill_n(padding, cell.rows, padding_);
    gather_patches(windows_, input_, input_ + windows_.bytes, windows_.channels, cell.first_row,
                   cell.rows, padding, codes_, stride);
    // In whole registers, no byte is flipped twice.
    const int64_t size = round_up(cell.rows * stride, kFusedOverread);
    if (flip_) copy_rows_({codes_, codes_, 0, 0, 1, size, flip_});
    point_at(codes_, stride, 0, cell.rows);
  }

  // The windows of one output row are copied as one wide window. The next row's copy follows it.
  void copy_lines(const Cell& cell) {
    const WindowAxis height = windows_.height, width = windows_.width;
    const int64_t channels = windows_.channels;
    uint8_t* corner = codes_;
    const auto pad = [code = padding_ ^ flip_](uint8_t* from, uint8_t* to) {
      if (from < to) std::memset(from, code, to - from);
    };
    const auto copy_windows = [&](int row, int count, int64_t image, int64_t y, int64_t x) {
      const int64_t left = width.start(x), span = (count - 1) * width.stride + width.window;
      const int64_t begin = std::clamp<int64_t>(-left, 0, span) * channels;
      const int64_t end = std::clamp<int64_t>(width.size - left, 0, span) * channels;
      for (int64_t line = 0; line < height.window; ++line) {
        const int64_t at = height.start(y) + line * height.dilation;
        uint8_t* const to = corner + line * line_stride_;
        const int64_t size = height.contains(at) ? end - begin : 0;
        const int64_t from = ((image * height.size + at) * width.size + left) * channels + begin;
        if (size > 0) copy_rows_({input_ + from, to + begin, 0, 0, 1, size, flip_});
        pad(to, to + begin), pad(to + begin + size, to + span * channels);
      }
      point_at(corner, width.stride * channels, row, count);
      corner += span * channels;
    };
    windows_.for_each_run(cell.first_row, cell.rows, copy_windows);
  }

  const Windows windows_;
  const RowLayout& layout_;
  void (*const copy_rows_)(const RowCopy&);
  const uint8_t* const input_;
  uint8_t* const codes_;
  const uint8_t flip_;
  const int32_t padding_;
  const int64_t line_stride_;
  int64_t first_row_ = -1;
  const uint8_t* starts_[kBlockRows];
};

}  // namespace jq
