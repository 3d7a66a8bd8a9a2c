// Pointers to the pixels of a block of windows, so that a kernel need not know of edges, strides or
// dilation. Depthwise convolution and pooling both walk it.
#pragma once

#include <cstring>

#include "runtime/grid.h"
#include "runtime/window.h"

namespace jq {

// The part of a table that a plan holds.
struct PixelLayout {
  // Result channel c reads input channel c / multiplier. Codes of two bytes need at most 256 taps,
  // no multiplier, and windows and cells that count their channels in bytes.
  PixelLayout(const Windows& windows, bool is_signed, int64_t multiplier = 1, int64_t code_size = 1)
      : windows(windows), is_signed(is_signed), multiplier(multiplier), code_size(code_size) {
    // A table has this many pointers at most, unless one window alone has more.
    constexpr int64_t kPointerBudget = 4096;
    // With more taps, the depthwise weights of a whole strip would not stay in the L2 cache.
    constexpr int64_t kMaxStripTaps = 256;
    windows_overlap = windows.width.dilation == 1 && windows.width.stride < windows.width.window;
    step = windows_overlap ? windows.width.stride * windows.height.window : windows.taps();
    max_rows = std::clamp<int64_t>(kPointerBudget / windows.taps(), 1, kBlockRows);
    max_columns = multiplier > 1 || windows.taps() > kMaxStripTaps ? kBlockColumns : kTableSize;
  }

  PixelLayout() = default;

  // Cuts results into cells that a table can hold.
  Grid cut(int64_t matrices, int64_t rows, int64_t columns, Job& job) const {
    return {matrices, {rows, max_rows, 1}, {columns, max_columns / code_size, kBlockColumns}, job};
  }
  // The memory holds a pixel of padding for each run, the pointers, and any repeated pixels.
  int64_t memory_size() const {
    const int64_t pixel_size = sizeof(void*) + (multiplier > 1 ? max_columns : 0);
    return max_rows * (max_columns + windows.taps() * pixel_size);
  }

  Windows windows;
  bool is_signed, windows_overlap;
  int64_t multiplier, code_size, step, max_rows, max_columns;
};

class PixelTable : PixelLayout {
 public:
  PixelTable(const PixelLayout& layout, const void* all_images, uint8_t* memory)
      : PixelLayout(layout),
        end_(static_cast<const uint8_t*>(all_images) + windows.bytes),
        memory_(memory) {}

  // Points at the windows of a cell. `padding` has a code for each of its rows.
  void point_at(const uint8_t* images, const Cell& cell, const int32_t* padding) {
    const int64_t first_column = cell.first_column, columns = cell.columns;
    const WindowAxis height = windows.height, width = windows.width;
    const int64_t channels = windows.channels, first_channel = first_column / multiplier;
    const int64_t read = round_up(columns, kPanelColumns * code_size);
    // Pixels so near the buffer's end that a whole panel would pass it are read from a copy.
    const int64_t tail =
        read == columns && multiplier == 1 ? 0 : std::min<int64_t>(read, end_ - images);
    const uint8_t* const last = end_ - tail;
    if (tail > 0) std::memcpy(last_bytes_, last, tail);

    const auto table = reinterpret_cast<const uint8_t**>(memory_ + max_rows * max_columns);
    const uint8_t** next = table;
    uint8_t* padded = nullptr;
    run_count_ = 0;
    const auto point_at_run = [&](int row, int count, int64_t image, int64_t y, int64_t x) {
      if (row == 0 || padding[row] != padding[row - 1]) {
        padded = memory_ + run_count_ * max_columns;
        std::memset(padded, padding[row], read);
      }
      runs_[run_count_++] = {next, count};
      // Overlapping windows are pointed at as one wide window.
      const int64_t spans = windows_overlap ? 1 : count;
      const int64_t span = width.window + (windows_overlap ? (count - 1) * width.stride : 0);
      for (int64_t line = 0; line < height.window; ++line) {
        const int64_t at = height.start(y) + line * height.dilation;
        const uint64_t size = height.contains(at) ? width.size : 0;
        const int64_t start = (image * height.size + at) * width.size;
        const uint8_t** to = next + line;
        for (int64_t i = 0; i < spans; ++i) {
          int64_t column = width.start(x + i);
          for (int64_t tap = 0; tap < span; ++tap, column += width.dilation, to += height.window) {
            if (windows_overlap && column >= 0) {
              // All but the last of the pixels that need no checks.
              const int64_t inside = std::min<int64_t>(span - tap, size - column) - 1;
              if (inside > 0 &&
                  (start + column + inside) * channels + first_channel < last - images) {
                const uint8_t* pixel = images + (start + column) * channels + first_channel;
                for (int64_t n = 0; n < inside; ++n, to += height.window, pixel += channels) {
                  *to = pixel;
                }
                tap += inside, column += inside;
              }
            }
            const uint8_t* pixel = padded;
            if (static_cast<uint64_t>(column) < size) {
              pixel = images + (start + column) * channels + first_channel;
              if (__builtin_expect(pixel >= last, false)) pixel = last_bytes_ + (pixel - last);
            }
            *to = pixel;
          }
        }
      }
      next += spans * span * height.window;
    };
    windows.for_each_run(cell.first_row, cell.rows, point_at_run);
    if (multiplier > 1) repeat_channels(table, next - table, first_column, columns);
  }

  // Calls visit(row, run) for each run of windows, in the block that starts at this column.
  template <class Visit>
  void for_each_run(const Cell& cell, int column, Visit visit) const {
    const int columns = std::min(kBlockColumns, cell.columns - column);
    for (int i = 0, row = 0; i < run_count_; row += runs_[i++].count) {
      visit(row,
            {runs_[i].pixels, windows.taps(), step, runs_[i].count, column, columns, is_signed});
    }
  }

 private:
  void repeat_channels(const uint8_t** pixels, int64_t count, int64_t first_column, int columns) {
    uint8_t sources[kBlockColumns];
    for (int i = 0; i < columns; ++i) sources[i] = (first_column % multiplier + i) / multiplier;
    auto* to = reinterpret_cast<uint8_t*>(pixels + max_rows * windows.taps());
    for (int64_t i = 0; i < count; ++i, to += max_columns) {
      const uint8_t* from = std::exchange(pixels[i], to);
      for (int column = 0; column < columns; ++column) to[column] = from[sources[column]];
    }
  }

  const uint8_t* const end_;
  uint8_t* const memory_;
  struct Run {
    const uint8_t* const* pixels;
    int count;
  } runs_[kBlockRows];
  int run_count_ = 0;
  uint8_t last_bytes_[2 * kTableSize];
};

}  // namespace jq
