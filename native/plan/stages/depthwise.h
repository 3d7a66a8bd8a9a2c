// A depthwise convolution on the fused kernels.
#pragma once

#include "plan/stages/fused.h"

namespace jq {

class DepthwiseStage final : public FusedStage {
 public:
  // Null for a window that the kernels do not serve.
  static std::shared_ptr<Stage> make(const Step& step, const ProductPlan& plan,
                                     const FusedKernels& kernels) {
    const WindowAxis down = plan.windows.height, across = plan.windows.width;
    const FusedDepthwise* kernel = kernels.depthwise(down.window, down.stride);
    if (!kernel || plan.group_columns > 1 || across.window != down.window ||
        across.stride != down.stride || across.dilation * down.dilation > 1) {
      return nullptr;
    }
    const auto stage = std::make_shared<DepthwiseStage>(step, plan, kernels, *kernel);
    const auto sums = stage->take_weights(step["weights"]);
    return stage->prepare_rescaling(step, plan, kernels, sums) ? stage : nullptr;
  }

  DepthwiseStage(const Step& step, const ProductPlan& plan, const FusedKernels& kernels,
                 const FusedDepthwise& kernel)
      : FusedStage(kDepthwise, step, plan, kernels), kernel_(kernel) {
    pixel_unit = windows_.width.outputs, pixel_step = kernel.lines * pixel_unit,
    column_unit = kBlockColumns;
    const double products = 1.0 * windows_.width.window * kernel.stacks * windows_.width.stride;
    cycles = 1.0 * pixels * round_up(columns, kernel.channels) *
             (kCyclesPerResult + products / kernel.channels);
  }

  void compute(const Addresses& at, Range some, Range part, uint8_t*) const override {
    const int64_t width = corners_.width, stride = windows_.width.stride;
    for (int64_t count; some.begin < some.end; some.begin += count) {
      const Cursor input(corners_, some.begin), result(results_, some.begin);
      const int64_t run = std::min(input.run(), some.size());
      const int64_t lines =
          run < width ? 1 : std::min(some.size() / width, corners_.height - input.y());
      kernel_.convolve({at.inputs[0] + input.offset(), at.output + result.offset(),
                        corners_.pixel / stride, corners_.line / stride, results_.pixel,
                        results_.line, run, lines, part.begin, part.end, weights_->data()},
                       bytes_);
      count = run * lines;
    }
  }

 private:
  // Gives the sum of each channel's weights.
  std::vector<int32_t> take_weights(const Value& weights) {
    const auto* given = static_cast<const int8_t*>(weights.data);
    const int64_t units = divide_up(columns, kernel_.channels);
    share_weights(weights, &kernel_, {}, units * unit_size() * kernel_.weight_size,
                  [&](uint8_t* packed) { pack(given, packed); });
    std::vector<int32_t> sums(columns);
    for (int64_t tap = 0; tap < windows_.taps(); ++tap) {
      for (int64_t i = 0; i < columns; ++i) sums[i] += given[tap * columns + i];
    }
    return sums;
  }

  int64_t unit_size() const {
    return kernel_.lines * windows_.width.window * kernel_.stacks * kernel_.channels *
           kernel_.stack;
  }

  void pack(const int8_t* given, uint8_t* packed) const {
    const int64_t window = windows_.width.window, stack_size = kernel_.channels * kernel_.stack;
    for (int64_t tap = 0; tap < window * window; ++tap) {
      for (int line = 0; line < kernel_.lines; ++line) {
        const int64_t y = tap / window + line;
        const int64_t stack = (line * window + tap % window) * kernel_.stacks + y / kernel_.stack;
        for (int64_t i = 0; i < columns; ++i) {
          const int64_t index = i / kernel_.channels * unit_size() + stack * stack_size +
                                i % kernel_.channels * kernel_.stack + y % kernel_.stack;
          store_weight(packed, index, kernel_.weight_size, given[tap * columns + i]);
        }
      }
    }
  }

  void prepare(const std::optional<ByteMap>& table) override {
    prepare_storing(table);
    corners_ = inputs[0].corners_of(windows_);
    results_ = output.as_images(corners_.height, corners_.width);
  }

  const FusedDepthwise& kernel_;
  View corners_, results_;
};

}  // namespace jq
