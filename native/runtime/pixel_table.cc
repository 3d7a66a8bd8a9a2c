#include "runtime/pixel_table.h"

#include <cstring>

#include "runtime/sizes.h"

namespace jq {

// Pointers in a table, unless one window alone has more.
constexpr int64_t kPointerBudget = 4096;

PixelTable::PixelTable(const Windows& windows, bool is_signed, int64_t multiplier)
    : windows_(windows),
      is_signed_(is_signed),
      multiplier_(multiplier),
      windows_overlap_(windows.width.dilation == 1 && windows.width.stride < windows.width.window),
      step_(windows_overlap_ ? windows.width.stride * windows.height.window : windows.taps()),
      max_rows_(std::clamp<int64_t>(kPointerBudget / windows.taps(), 1, kBlockRows)),
      max_columns_(multiplier > 1 || windows.taps() > 256 ? kBlockColumns : kTableSize) {}

// The memory holds a pixel of padding for each run, the pointers, and any repeated pixels.
int64_t PixelTable::memory_size() const {
  const int64_t pixel_size = sizeof(void*) + (multiplier_ > 1 ? max_columns_ : 0);
  return max_rows_ * (max_columns_ + windows_.taps() * pixel_size);
}

void PixelTable::point_at(const uint8_t* images, int64_t first_row, int rows, int64_t first_column,
                          int columns, const int32_t* padding) {
  const WindowAxis height = windows_.height, width = windows_.width;
  const int64_t channels = windows_.channels, first_channel = first_column / multiplier_;
  const int64_t read = round_up(columns, kPanelColumns);
  // Pixels so near the buffer's end that a whole panel would pass it are read from a copy.
  const int64_t tail =
      read == columns && multiplier_ == 1 ? 0 : std::min(read, windows_.end - images);
  const uint8_t* const last = windows_.end - tail;
  if (tail > 0) std::memcpy(last_bytes_, last, tail);

  const auto table = reinterpret_cast<const uint8_t**>(memory_ + max_rows_ * max_columns_);
  const uint8_t** next = table;
  uint8_t* padded = nullptr;
  run_count_ = 0;
  windows_.for_each_run(
      first_row, rows, [&](int row, int count, int64_t image, int64_t y, int64_t x) {
        if (row == 0 || padding[row] != padding[row - 1]) {
          padded = memory_ + run_count_ * max_columns_;
          std::memset(padded, padding[row], read);
        }
        runs_[run_count_++] = {next, count};
        // Overlapping windows are pointed at as one wide window.
        const int64_t spans = windows_overlap_ ? 1 : count;
        const int64_t span = width.window + (windows_overlap_ ? (count - 1) * width.stride : 0);
        for (int64_t line = 0; line < height.window; ++line) {
          const int64_t at = height.start(y) + line * height.dilation;
          const uint64_t size = height.contains(at) ? width.size : 0;
          const int64_t start = (image * height.size + at) * width.size;
          const uint8_t** to = next + line;
          for (int64_t i = 0; i < spans; ++i) {
            int64_t column = width.start(x + i);
            for (int64_t tap = 0; tap < span;
                 ++tap, column += width.dilation, to += height.window) {
              if (windows_overlap_ && column >= 0) {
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
      });
  if (multiplier_ > 1) repeat_channels(table, next - table, first_column, columns);
}

void PixelTable::repeat_channels(const uint8_t** pixels, int64_t count, int64_t first_column,
                                 int columns) {
  uint8_t sources[kBlockColumns];
  for (int i = 0; i < columns; ++i) sources[i] = (first_column % multiplier_ + i) / multiplier_;
  auto* to = reinterpret_cast<uint8_t*>(pixels + max_rows_ * windows_.taps());
  for (int64_t i = 0; i < count; ++i, to += max_columns_) {
    const uint8_t* from = std::exchange(pixels[i], to);
    for (int column = 0; column < columns; ++column) to[column] = from[sources[column]];
  }
}

}  // namespace jq
