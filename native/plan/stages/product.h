// A matrix product or a convolution on the fused kernels.
#pragma once

#include "plan/stages/fused.h"

namespace jq {

class ProductStage final : public FusedStage {
 public:
  // Null for a product that the kernels do not serve.
  static std::shared_ptr<Stage> make(const Step& step, const ProductPlan& plan,
                                     const FusedKernels& kernels) {
    if (plan.groups > 1 || plan.format != WeightFormat::kQuadPanels) return nullptr;
    const auto stage = std::make_shared<ProductStage>(step, plan, kernels);
    std::vector<int32_t> sums(round_up(plan.columns, kPanelColumns));
    for (int64_t column = 0; column < plan.columns; column += kPanelColumns) {
      std::memcpy(&sums[column], stage->weights_of(column) + plan.panel_bytes - kLineBytes,
                  kLineBytes);
    }
    return stage->prepare_rescaling(step, plan, kernels, sums) ? stage : nullptr;
  }

  ProductStage(const Step& step, const ProductPlan& plan, const FusedKernels& kernels)
      : FusedStage(kProduct, step, plan, kernels),
        kernel_(*kernels.product(pixels, plan.depth)),
        panels_(step["weights"]),
        panel_bytes_(plan.panel_bytes) {
    constexpr double kWeightsPerCycle = 32;  // from the L2 cache
    pixel_step = kernel_.tile_rows, pixel_unit = 2;
    column_unit = std::max<int64_t>(kernel_.block_columns, kBlockColumns);
    cycles = weight_bytes / kWeightsPerCycle +
             1.0 * pixels * round_up(columns, kernel_.lanes) *
                 (kCyclesPerResult + 1.0 * plan.depth / kernel_.products_per_cycle);
  }

  void compute(const Addresses& at, Range some, Range part, uint8_t* scratch) const override {
    const uint8_t* from[kBlockRows];
    uint8_t* to[kBlockRows];
    Cursor input(corners_, some.begin), result(output, some.begin);
    for (int64_t left = some.size(); left > 0; left -= kBlockRows) {
      const int count = std::min<int64_t>(left, kBlockRows);
      point_at(input, at.inputs[0], corners_.pixel, count, from);
      point_at(result, at.output, output.pixel, count, to);
      kernel_.multiply({from, to, count, offsets_.data(), static_cast<int64_t>(offsets_.size()),
                        run_steps_, weights_->data(), block_bytes_, part.begin, part.end, scratch},
                       bytes_);
    }
  }

 private:
  template <class Byte>
  static void point_at(Cursor& cursor, Byte* buffer, int64_t stride, int count, Byte** pointers) {
    for (int run; count > 0; count -= run) {
      run = std::min<int64_t>(count, cursor.run());
      Byte* pixel = buffer + cursor.offset();
      for (int i = 0; i < run; ++i, pixel += stride) *pointers++ = pixel;
      cursor.advance(run);
    }
  }

  const int8_t* weights_of(int64_t column) const {
    return static_cast<const int8_t*>(panels_.data) + column / kPanelColumns * panel_bytes_ +
           column % kPanelColumns * kQuad;
  }

  void prepare(const std::optional<ByteMap>& table) override {
    prepare_storing(table);
    const View& input = inputs[0];
    const WindowAxis down = windows_.height, across = windows_.width;
    const int64_t line = input.as_images(down.size, across.size).line;
    corners_ = needs.windows ? input.corners_of(windows_) : input;
    // A window's line is one run of codes, unless other codes lie between its pixels.
    const int64_t run_taps = across.dilation * input.pixel == input.channels ? across.window : 1;
    const int64_t run_depth = run_taps * input.channels;
    run_steps_ = divide_up(run_depth, kernel_.step_depth);
    for (int64_t tap = 0; tap < windows_.taps(); tap += run_taps) {
      const int64_t start = tap / across.window * down.dilation * line +
                            tap % across.window * across.dilation * input.pixel;
      for (int64_t at = 0; at < run_depth; at += kernel_.step_depth) offsets_.push_back(start + at);
    }
    const int64_t steps = round_up(offsets_.size(), kernel_.step_multiple);
    block_bytes_ = steps * kernel_.step_depth * kernel_.block_columns * kernel_.weight_size;
    scratch_bytes = (steps + kernel_.step_multiple) * kernel_.scratch_per_step;
    const int64_t runs = windows_.taps() / run_taps;
    // Runs of whole steps pack alike, however the depth is cut into them.
    const int64_t padded_run = run_depth % kernel_.step_depth ? run_depth : 0;
    share_weights(panels_, &kernel_, {runs * run_depth, padded_run},
                  divide_up(columns, kernel_.block_columns) * block_bytes_,
                  [&](uint8_t* packed) { pack(runs, run_depth, packed); });
  }

  void pack(int64_t runs, int64_t run_depth, uint8_t* packed) const {
    const FusedProduct kernel = kernel_;
    const int depth_stride = kernel.is_depth_major ? kernel.lanes : 1;
    const int lane_stride = kernel.is_depth_major ? 1 : kernel.step_depth;
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t place = column % kernel.block_columns, lane = place % kernel.lanes;
      const int64_t width =
          round_up(std::min<int64_t>(kernel.block_columns, columns - column + place), kernel.lanes);
      const int8_t* from = weights_of(column);
      uint8_t* block = packed + column / kernel.block_columns * block_bytes_;
      int64_t to = (place - lane) * kernel.step_depth + lane * lane_stride;
      for (uint64_t depth = 0, run = 0; run < static_cast<uint64_t>(runs); ++run) {
        for (int64_t left = run_depth; left > 0; to += width * kernel.step_depth) {
          for (int i = 0; i < kernel.step_depth && left > 0; ++i, --left, ++depth) {
            store_weight(block, to + i * depth_stride, kernel.weight_size,
                         from[depth / kQuad * kLineBytes + depth % kQuad]);
          }
        }
      }
    }
  }

  const FusedProduct& kernel_;
  const Value panels_;  // These are borrowed until it is placed.
  const int64_t panel_bytes_;
  View corners_;
  std::vector<int64_t> offsets_;
  int64_t run_steps_ = 0, block_bytes_ = 0;
};

}  // namespace jq
