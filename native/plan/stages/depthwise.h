// A depthwise convolution on the fused kernels.
#pragma once

#include "plan/stages/fused.h"

namespace jq {

class DepthwiseStage final : public FusedStage {
 public:
  // Null for a window that the kernels do not serve.
  static std::shared_ptr<Stage> make(const Step& step, const ProductPlan& plan) {
    const WindowAxis down = plan.windows.height, across = plan.windows.width;
    const FusedDepthwise* kernel = plan.fused->depthwise(down.window, down.stride);
    if (!kernel || plan.group_columns > 1 || across.window != down.window ||
        across.stride != down.stride || across.dilation * down.dilation > 1 ||
        plan.rounding == Rounding::kFloat64) {
      return nullptr;
    }
    const auto stage = std::make_shared<DepthwiseStage>(step, plan, *kernel);
    return stage->columns_.prepare(plan, 0, plan.columns) ? stage : nullptr;
  }

  DepthwiseStage(const Step& step, const ProductPlan& plan, const FusedDepthwise& kernel)
      : FusedStage(kDepthwise, step, plan), kernel_(kernel) {
    pixel_unit = windows_.width.outputs, pixel_step = kernel.lines * pixel_unit,
    column_unit = kBlockColumns;
    cycles = 1.0 * pixels * round_up(columns, kernel.channels) *
             (kFusedResultCycles + 1.0 * kernel.steps / kernel.channels);
    const auto* weights = static_cast<const int8_t*>(step["weights"].data);
    int32_t* const sums = columns_.weight_sums();
    std::fill_n(sums, columns, 0);
    for (int64_t tap = 0; tap < plan.depth; ++tap) {
      for (int64_t i = 0; i < columns; ++i) sums[i] += weights[tap * columns + i];
    }
    share_weights(step["weights"], &kernel, {},
                  divide_up(columns, kernel.channels) * kernel.unit_bytes,
                  [&](uint8_t* packed) { kernel.pack(weights, columns, packed); });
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
                       columns_.stage);
      count = run * lines;
    }
  }

 private:
  void prepare(const std::optional<ByteMap>& table) override {
    prepare_storing(table);
    corners_ = inputs[0].corners_of(windows_);
    results_ = output.as_images(corners_.height, corners_.width);
  }

  const FusedDepthwise& kernel_;
  View corners_, results_;
};

}  // namespace jq
