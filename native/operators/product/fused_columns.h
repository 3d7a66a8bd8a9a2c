// What the fused kernels need to know of a product, in a single call as in a prepared one.
#pragma once

#include "operators/product/finisher.h"

namespace jq {

// Rescaling a sum and storing its byte take about this long.
constexpr double kFusedResultCycles = 0.3;

// Returns whether all the weights' zero points are 0, as the fused kernels need them.
inline bool has_centred_weights(const ProductPlan& plan) {
  const auto* zero_points = static_cast<const int32_t*>(plan.weight_zero_point.data);
  return std::all_of(zero_points, zero_points + plan.weight_zero_point.size,
                     [](int32_t zero_point) { return zero_point == 0; });
}

// Returns the input's code for a real zero.
inline int32_t padding_code(const ProductPlan& plan) {
  int32_t code[1 + Broadcast::kOverrun];
  gather_codes(plan.input_zero_point, plan.input_is_signed, 0, 1, code);
  return code[0];
}

inline int64_t block_bytes(const FusedProduct& kernel, int64_t depth) {
  return round_up(depth, kernel.depth_multiple) * kernel.block_columns * kernel.weight_size;
}

inline int64_t staging_bytes(const FusedProduct& kernel, int64_t depth) {
  return (round_up(depth, kernel.depth_multiple) + kernel.depth_multiple) * kernel.scratch_per_code;
}

inline double cycles_of(const ProductPlan& plan, const FusedProduct& kernel) {
  return 1.0 * plan.batch_rows * round_up(plan.columns, kernel.lanes) *
         (kFusedResultCycles + 1.0 * plan.depth / kernel.products_per_cycle);
}

// The way from the sums of some columns to their bytes.
class FusedColumns {
 public:
  // A column has its fields, and its offset, bias and scale.
  static int64_t memory_size(int64_t columns) {
    return room_for(columns) * (kColumnFields + 3) * sizeof(int32_t);
  }

  FusedColumns(uint8_t* memory, int64_t columns)
      : room_(room_for(columns)), memory_(reinterpret_cast<int32_t*>(memory)) {}

  // The sum of each column's weights goes here before `prepare`.
  int32_t* weight_sums() const { return memory_; }

  // Returns false if the kernels cannot rescale these columns exactly.
  bool prepare(const ProductPlan& plan, int64_t first, int64_t columns) {
    int32_t *const offsets = weight_sums(), *const biases = memory_ + room_;
    auto* const scales = reinterpret_cast<float*>(memory_ + 2 * room_);
    plan.weight_scale.gather(first, columns, scales), plan.bias.gather(first, columns, biases);
    const uint32_t zero_point =
        padding_code(plan) + 128 * (plan.input_is_signed - plan.fused->signed_codes);
    for (int64_t i = 0; i < columns; ++i) offsets[i] *= -zero_point;
    for (int64_t i = columns; i < round_up(columns, kPanelColumns); ++i)
      scales[i] = 1, biases[i] = offsets[i] = 0;
    const auto only = [](const Parameter& real) { return *static_cast<const float*>(real.data); };
    const bool fits = plan.fused->prepare_stage(
        {only(plan.input_scale), only(plan.scale), only(plan.zero_point), plan.low, plan.high,
         plan.range, plan.rounding, plan.result_is_signed, columns, plan.depth * 128 * UINT8_MAX,
         scales, biases, offsets},
        stage, memory_ + 3 * room_);
    stage.flip = plan.result_is_signed ? 128 : 0;
    return fits;
  }

  ByteStage stage = {};

 private:
  static int64_t room_for(int64_t columns) {
    return round_up(columns + Broadcast::kOverrun, kPanelColumns);
  }

  const int64_t room_;
  int32_t* const memory_;
};

}  // namespace jq
