// A matrix product or a convolution on the fused kernels.
#pragma once

#include "operators/product/panels.h"
#include "plan/stages/fused.h"

namespace jq {

class ProductStage final : public FusedStage {
 public:
  // Null for a product that the kernels do not serve.
  static std::shared_ptr<Stage> make(const Step& step, const ProductPlan& plan) {
    if (plan.format != WeightFormat::kQuadPanels) return nullptr;
    const auto stage = std::make_shared<ProductStage>(step, plan);
    return stage->columns_.prepare(plan, 0, plan.columns) ? stage : nullptr;
  }

  ProductStage(const Step& step, const ProductPlan& plan)
      : FusedStage(kProduct, step, plan),
        kernel_(*plan.fused->product(pixels, plan.depth)),
        panels_(step["weights"]),
        strip_{static_cast<const int8_t*>(panels_.data), plan.panel_bytes, columns, plan.depth} {
    constexpr double kWeightsPerCycle = 32;  // from the L2 cache
    pixel_step = kernel_.tile_rows, pixel_unit = 2;
    column_unit = std::max<int64_t>(kernel_.block_columns, kBlockColumns);
    cycles = weight_bytes / kWeightsPerCycle + cycles_of(plan, kernel_);
    copy_column_sums(strip_, columns_.weight_sums());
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
                       columns_.stage);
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
    const int64_t depth = offsets_.size() * kernel_.step_depth, runs = windows_.taps() / run_taps;
    block_bytes_ = block_bytes(kernel_, depth), scratch_bytes = staging_bytes(kernel_, depth);
    // Runs of whole steps pack alike, however the depth is cut into them.
    const int64_t padded_run = run_depth % kernel_.step_depth ? run_depth : 0;
    share_weights(panels_, &kernel_, {runs * run_depth, padded_run},
                  divide_up(columns, kernel_.block_columns) * block_bytes_, [&](uint8_t* packed) {
                    padded_run ? pack_with_padding(runs, run_depth, packed)
                               : kernel_.pack(strip_, packed, block_bytes_);
                  });
  }

  // Zero weights fill up the last step of each run.
  void pack_with_padding(int64_t runs, int64_t run_depth, uint8_t* packed) const {
    const int64_t padded_run = run_steps_ * kernel_.step_depth;
    std::vector<uint8_t> panels(padded_panels_size(columns, runs * padded_run));
    kernel_.pack(pad_runs(strip_, run_depth, padded_run, panels.data()), packed, block_bytes_);
  }

  const FusedProduct& kernel_;
  const Value panels_;  // These are borrowed until it is placed.
  const PanelStrip strip_;
  View corners_;
  std::vector<int64_t> offsets_;
  int64_t run_steps_ = 0, block_bytes_ = 0;
};

}  // namespace jq
