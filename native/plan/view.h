// Where a tensor of bytes lies in a buffer. Its last axis is its channels, and the others number
// its pixels. The buffer may have more channels, and margins around its images.
#pragma once

#include <cstring>
#include <optional>

#include "runtime/window.h"

namespace jq {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

struct View {
  int64_t buffer = -1, origin = 0, channels = 0;
  int64_t width = 1, height = 1;           // Without margins, all pixels make one line.
  int64_t pixel = 0, line = 0, image = 0;  // strides, in bytes
  uint8_t flip = 0;                        // 128 if int8 codes are stored as uint8, or the reverse

  // The same pixels as images of this size, which is theirs already if they have margins.
  View as_images(int64_t new_height, int64_t new_width) const {
    if (height == new_height && width == new_width) return *this;
    const int64_t new_line = new_width * pixel;
    return {buffer, origin, channels, new_width, new_height, pixel, new_line, new_height * new_line,
            flip};
  }
  // A view whose pixels are the first of each window.
  View corners_of(const Windows& windows) const {
    const WindowAxis down = windows.height, across = windows.width;
    View corners = as_images(down.size, across.size);
    corners.origin -= down.padding * corners.line + across.padding * pixel;
    corners.height = down.outputs, corners.line *= down.stride;
    corners.width = across.outputs, corners.pixel *= across.stride;
    return corners;
  }
};

// Walks a view's pixels, in runs that are evenly spaced.
class Cursor {
 public:
  Cursor(const View& view, int64_t pixel) : view_(view), x_(pixel), line_start_(view.origin) {
    if (pixel < view.width) return;
    const int64_t line = pixel / view.width;
    x_ = pixel % view.width, y_ = line % view.height;
    line_start_ += line / view.height * view.image + y_ * view.line;
  }

  int64_t offset() const { return line_start_ + x_ * view_.pixel; }
  int64_t x() const { return x_; }
  int64_t y() const { return y_; }
  int64_t run() const { return view_.width - x_; }
  // The count is at most the run.
  void advance(int64_t count) {
    if ((x_ += count) < view_.width) return;
    x_ = 0, line_start_ += view_.line;
    if (++y_ == view_.height) y_ = 0, line_start_ += view_.image - view_.height * view_.line;
  }

 private:
  const View& view_;
  int64_t x_, y_ = 0, line_start_;
};

// A whole buffer. Windows read its margins as their padding, and so need no checks of edges.
struct Frame {
  View view;
  int64_t top = 0, left = 0;  // in bytes
  std::optional<uint8_t> margin_byte;

  // Where the bytes that go with a pixel begin: a line's first has the margins before it.
  int64_t start_of(int64_t pixel) const {
    const Cursor at(view, pixel);
    return at.offset() - (at.x() > 0 ? 0 : left + (at.y() > 0 ? 0 : top));
  }
  void fill_margins(uint8_t* buffer, Range pixels) const {
    if (!margin_byte) return;
    int64_t filled = start_of(pixels.begin);
    const auto fill_to = [&](int64_t end) {
      std::memset(buffer + filled, *margin_byte, end - filled);
    };
    Cursor at(view, pixels.begin);
    for (int64_t left_over = pixels.size(), count; left_over > 0; left_over -= count) {
      fill_to(at.offset());
      count = std::min(at.run(), left_over);
      filled = at.offset() + count * view.pixel;
      at.advance(count);
    }
    fill_to(start_of(pixels.end));
  }
};

}  // namespace jq
