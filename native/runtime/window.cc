#include "runtime/window.h"

#include <cstring>

namespace jq {
namespace {

// Keeps every position far from overflow.
constexpr int64_t kMaxWindowOption = 1 << 20;

WindowAxis make_axis(int64_t size, int64_t outputs, const WindowOptions& options, int index) {
  const WindowAxis axis = {size,
                           outputs,
                           options.window[index],
                           options.strides[index],
                           options.dilation[index],
                           options.padding[2 * index]};
  const int64_t behind = options.padding[2 * index + 1];
  const auto fits = [](int64_t option, int64_t least) {
    return option >= least && option <= kMaxWindowOption + least;
  };
  require(fits(axis.window, 1) && fits(axis.stride, 1) && fits(axis.dilation, 1) &&
              fits(axis.padding, 0) && fits(behind, 0),
          "a window's option is out of range");
  const int64_t slack = axis.padding + size + behind - (axis.window - 1) * axis.dilation - 1;
  require(outputs == (slack < 0 ? 0 : slack / axis.stride + 1),
          "the result's shape does not match the windows");
  return axis;
}

inline void copy_with_overrun(uint8_t* to, const uint8_t* from, int64_t size, const uint8_t* end) {
  constexpr int kMaxMoves = 4;  // Beyond these, a call of memcpy is faster.
  if (size > kMaxMoves * kPatchOverrun || end - from < size + kPatchOverrun) {
    std::memcpy(to, from, size);
    return;
  }
  int64_t at = 0;
  do {
    std::memcpy(to + at, from + at, kPatchOverrun);
    __asm__("");  // or the compiler makes this loop a call of memcpy
  } while ((at += kPatchOverrun) < size);
}

inline void fill_with_overrun(uint8_t* to, uint8_t code, int64_t size) {
  if (size > kPatchOverrun) {
    std::memset(to, code, size);
  } else if (size > 0) {
    std::memset(to, code, kPatchOverrun);
  }
}

}  // namespace

Windows::Windows(Spec images, Spec result, const WindowOptions& options) {
  const Shape shape = images.shape;
  const size_t rank = shape.count;
  require_elements(result);
  require(rank >= 4 && result.shape.count == rank,
          "the images and the result need one rank, at least 4");
  require(options.window.count == 2 && options.strides.count == 2 && options.dilation.count == 2 &&
              options.padding.count == 4,
          "a window's option has the wrong length");
  height = make_axis(shape[rank - 3], result.shape[rank - 3], options, 0);
  width = make_axis(shape[rank - 2], result.shape[rank - 2], options, 1);
  channels = shape[rank - 1];
  bytes = images.bytes();
}

void require_same_images(Spec images, Spec result) {
  const Shape from = images.shape, to = result.shape;
  require(from.count >= 3 && to.count == from.count && from.back() == to.back() &&
              std::equal(to.begin(), to.end() - 3, from.begin()),
          "the result does not match the images");
}

void gather_patches(const Windows& shared, const uint8_t* images, const uint8_t* limit,
                    int64_t channels, int64_t first_row, int rows, const int32_t* padding,
                    uint8_t* patches, int64_t stride) {
  const Windows windows = shared;  // a copy, which stores of bytes cannot alias
  const WindowAxis height = windows.height, width = windows.width;
  const int64_t line_size = width.window * channels;
  const bool lines_are_whole = channels == windows.channels && width.dilation == 1;
  const auto copy_run = [&](int row, int count, int64_t image, int64_t y, int64_t x) {
    for (int64_t line = 0; line < height.window; ++line) {
      const int64_t at = height.start(y) + line * height.dilation;
      uint8_t* to = patches + row * stride + line * line_size;
      if (!height.contains(at)) {
        for (int i = 0; i < count; ++i) fill_with_overrun(to + i * stride, padding[row], line_size);
        continue;
      }
      const uint8_t* from = images + (image * height.size + at) * width.size * windows.channels;
      // Windows that start up to here are copied in one or two moves.
      const int64_t last_short = lines_are_whole && line_size <= 2 * kPatchOverrun &&
                                         limit - from >= width.size * channels + kPatchOverrun
                                     ? width.size - width.window
                                     : -1;
      for (int64_t i = 0, left = width.start(x); i < count;
           ++i, left += width.stride, to += stride) {
        if (left >= 0 && left <= last_short) {
          std::memcpy(to, from + left * channels, kPatchOverrun);
          if (line_size > kPatchOverrun) {
            std::memcpy(to + kPatchOverrun, from + left * channels + kPatchOverrun, kPatchOverrun);
          }
          continue;
        }
        if (lines_are_whole) {
          const int64_t begin = std::clamp<int64_t>(-left, 0, width.window) * channels;
          const int64_t end = std::clamp<int64_t>(width.size - left, 0, width.window) * channels;
          fill_with_overrun(to, padding[row], begin);
          if (begin < end) {
            copy_with_overrun(to + begin, from + (left * channels + begin), end - begin, limit);
          }
          fill_with_overrun(to + end, padding[row], line_size - end);
          continue;
        }
        for (int64_t tap = 0, column = left; tap < width.window; ++tap, column += width.dilation) {
          if (width.contains(column)) {
            copy_with_overrun(to + tap * channels, from + column * windows.channels, channels,
                              limit);
          } else {
            std::memset(to + tap * channels, padding[row], channels);
          }
        }
      }
    }
  };
  windows.for_each_run(first_row, rows, copy_run);
}

}  // namespace jq
