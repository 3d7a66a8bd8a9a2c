// Where the codes of a window lie in the images.
#pragma once

#include "cuda/products/api.h"
#include "cuda/products/instructions.cuh"

namespace jq::cuda {

// One depth of a window: its distance from the corner in pixels, and its channel.
struct Tap {
  int down, across, channel;

  JQ_INLINE Tap(const Layer& layer, int depth) {
    const int pixel = depth / layer.channels;
    down = pixel / layer.width.window * layer.height.dilation;
    across = pixel % layer.width.window * layer.width.dilation;
    channel = depth - pixel * layer.channels;
  }

  JQ_INLINE void advance(const Layer& layer, int depths) {
    JQ_ROLLED
    for (channel += depths; channel >= layer.channels; channel -= layer.channels) {
      across += layer.width.dilation;
      if (across == layer.width.window * layer.width.dilation)
        across = 0, down += layer.height.dilation;
    }
  }

  // By one depth, with no branch.
  JQ_INLINE void step(const Layer& layer) {
    const bool ends_pixel = ++channel == layer.channels;
    channel = ends_pixel ? 0 : channel, across += ends_pixel ? layer.width.dilation : 0;
    const bool ends_line = across == layer.width.window * layer.width.dilation;
    across = ends_line ? 0 : across, down += ends_line ? layer.height.dilation : 0;
  }

  // Offsets may wrap, but not their sum for a code inside the image.
  JQ_INLINE uint32_t offset(const Layer& layer) const {
    return (static_cast<uint32_t>(down) * layer.width.size + across) * layer.channels + channel;
  }
};

// The top left of the window of one row of the result.
struct Corner {
  int y, x;
  uint32_t offset;

  Corner() = default;
  JQ_INLINE Corner(const Layer& layer, int row) {
    const unsigned line = static_cast<unsigned>(row) / layer.width.outputs,
                   image = line / layer.height.outputs;
    y = (line - image * layer.height.outputs) * layer.height.stride - layer.height.padding;
    x = (row - line * layer.width.outputs) * layer.width.stride - layer.width.padding;
    offset = ((image * layer.height.size + y) * layer.width.size + x) * layer.channels;
    if (row >= layer.rows) y = INT32_MIN;  // It sees nothing.
    y = kept(y), x = kept(x), offset = kept(offset);
  }

  JQ_INLINE bool sees(const Layer& layer, Tap tap) const {
    return (static_cast<unsigned>(y + tap.down) < static_cast<unsigned>(layer.height.size)) &
           (static_cast<unsigned>(x + tap.across) < static_cast<unsigned>(layer.width.size));
  }
};

}  // namespace jq::cuda
