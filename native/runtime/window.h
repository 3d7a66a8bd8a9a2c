// Windows that slide over NHWC images of bytes. Results are numbered in rows: image by image, then
// by height, then by width.
#pragma once

#include "runtime/tensor.h"

namespace jq {

struct WindowAxis {
  int64_t size, outputs, window, stride, dilation, padding;  // the padding is that in front

  int64_t start(int64_t output) const { return output * stride - padding; }
  bool contains(int64_t at) const { return at >= 0 && at < size; }
  // The padding that the last window reads behind the image.
  int64_t behind() const {
    return std::max<int64_t>(0, start(outputs - 1) + (window - 1) * dilation + 1 - size);
  }
  bool is_pointwise() const { return window == 1 && stride == 1 && !padding && size == outputs; }
};

// The attributes of a call: pairs for height and width, and (top, bottom, left, right).
struct WindowOptions {
  Shape window, strides, dilation, padding;
};

struct Windows {
  // Any axes before the last three count as images.
  Windows(Spec images, Spec result, const WindowOptions&);
  Windows() = default;

  int64_t taps() const { return height.window * width.window; }
  int64_t rows_per_image() const { return height.outputs * width.outputs; }

  // Calls visit(row, count, image, y, x) for each run of those rows that lie side by side. `row`
  // counts from `first`, and (y, x) is the run's first place in the result.
  template <class Visit>
  void for_each_run(int64_t first, int rows, Visit visit) const {
    int64_t x = first % width.outputs, y = first / width.outputs % height.outputs;
    int64_t image = first / rows_per_image();
    for (int row = 0, count; row < rows; row += count, x = 0) {
      count = std::min<int64_t>(rows - row, width.outputs - x);
      visit(row, count, image, y, x);
      if (++y == height.outputs) y = 0, ++image;
    }
  }

  WindowAxis height, width;
  int64_t channels, bytes;  // The bytes are those of all the images.
};

// The two may differ only in their height and width.
void require_same_images(Spec images, Spec result);

// How many bytes past a row's end `gather_patches` may write.
constexpr int kPatchOverrun = 16;

// Copies the windows of some rows, [height][width][channel], taking `channels` of them from where
// `images` points, and reading nothing from `limit` on. `padding` has a code for each row.
void gather_patches(const Windows&, const uint8_t* images, const uint8_t* limit, int64_t channels,
                    int64_t first_row, int rows, const int32_t* padding, uint8_t* to,
                    int64_t stride);

}  // namespace jq
