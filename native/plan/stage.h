// A step of a plan that computes any range of its pixels, between views of any layout.
#pragma once

#include "plan/graph.h"
#include "plan/view.h"

namespace jq {

// The first byte of each buffer that a stage uses.
struct Addresses {
  const uint8_t* inputs[kMaxInputs];
  uint8_t* output;
};

// What a stage asks of the memory of its input.
struct Needs {
  std::optional<bool> is_signed;  // Fused kernels need this, and some readable bytes after it.
  std::optional<Windows> windows;
  int32_t padding_code = 0;
};

class Stage {
 public:
  enum Kind { kProduct, kDepthwise, kBinary, kTable, kCopy };

  virtual ~Stage() = default;

  // Gives it its views, and the step's final table. Only then can it compute.
  void place(const std::vector<View>& from, const View& to, const std::optional<ByteMap>& table) {
    inputs = from, output = to;
    prepare(table);
  }
  // The columns are all of them, or start on a multiple of `column_unit`.
  virtual void compute(const Addresses&, Range pixels, Range columns, uint8_t* scratch) const = 0;

  // The pixels of the input from which these are computed.
  Range reads(Range some) const {
    if (!needs.windows) return some;
    const WindowAxis down = needs.windows->height, across = needs.windows->width;
    const auto line_read = [&](int64_t pixel, int64_t tap) {
      const int64_t line = pixel / across.outputs;
      const int64_t y = down.start(line % down.outputs) + tap * down.dilation;
      return line / down.outputs * down.size + std::clamp<int64_t>(y, 0, down.size - 1);
    };
    return {line_read(some.begin, 0) * across.size,
            (line_read(some.end - 1, down.window - 1) + 1) * across.size};
  }

  // It may read so many bytes past the end of its input's buffer.
  int64_t overread() const {
    return kFusedOverread + (kind == kDepthwise ? kDepthwiseOverread * inputs[0].pixel : 0);
  }

  Kind kind;
  Needs needs;
  int64_t pixels, columns;
  // It is fastest on multiples of `pixel_step`, and wastes little on those of `pixel_unit`.
  int64_t pixel_step = 1, pixel_unit = 1, column_unit;
  int64_t weight_bytes = 0, scratch_bytes = 0;
  double cycles;
  std::vector<View> inputs;
  View output;

 protected:
  Stage(Kind kind, const Value& result)
      : kind(kind), pixels(result.pixels()), columns(result.channels()), column_unit(columns) {}

  virtual void prepare(const std::optional<ByteMap>& table) = 0;
};

}  // namespace jq
