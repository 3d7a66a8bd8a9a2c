// The scale with which a layer quantizes its weights, and its bias in steps of that scale.
// jaxquant/_convert/weight_scale.py defines them.
#pragma once

#include <cmath>

#include "runtime/tensor.h"

namespace jq {

struct WeightScaleOperands {
  const float *weights, *bias, *input_scale, *weight_scale, *result_scale;
};

struct WeightScalePlan {
  int64_t rows, columns, scales;

  // `check` becomes NaN if a weight or a bias is not finite, and else zero.
  void run(const WeightScaleOperands& given, float* scale, int32_t* steps, float* check) const {
    constexpr int64_t kStrip = 256;  // The columns whose bits are gathered in one pass.
    constexpr int32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000, kLeastNormal = 0x00800000;
    const float input_scale = *given.input_scale;
    const auto finish = [&](int64_t index, int32_t greatest, float bias) {
      const float fitting = *given.result_scale / (128 * input_scale);
      const float chosen = given.weight_scale[index], least = bias * 0x1p-30f / input_scale;
      scale[index] = std::max(greatest < kLeastNormal ? std::min(chosen, fitting) : chosen, least);
    };
    // The bits of magnitudes are ordered as the magnitudes are, with NaN above all.
    int32_t greatest_weight = 0;
    float greatest_bias = 0;
    *check = 0;
    for (int64_t first = 0; first < columns; first += kStrip) {
      const int64_t count = std::min(kStrip, columns - first);
      int32_t greatest[kStrip] = {};
      for (int64_t row = 0; row < rows; ++row) {
        const float* weights = given.weights + row * columns + first;
        for (int64_t i = 0; i < count; ++i) {
          greatest[i] = std::max(greatest[i], __builtin_bit_cast(int32_t, weights[i]) & kMagnitude);
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        const float bias = std::abs(given.bias[first + i]);
        if (greatest[i] >= kInfinity || !std::isfinite(bias)) *check = NAN;
        greatest_weight = std::max(greatest_weight, greatest[i]);
        greatest_bias = std::max(greatest_bias, bias);
        if (scales == columns) finish(first + i, greatest[i], bias);
      }
    }
    if (scales != columns) finish(0, greatest_weight, greatest_bias);
    for (int64_t column = 0; column < columns; ++column) {
      constexpr float kMaxSteps = 0x1p31f - 128;  // This is the greatest float in an int32.
      const float step = input_scale * scale[scales == columns ? column : 0];
      const float count = std::nearbyint(given.bias[column] / step);
      steps[column] = std::isnan(count) ? 0 : std::clamp(count, -kMaxSteps, kMaxSteps);
    }
  }
};

inline WeightScalePlan prepare_weight_scale(Tensors operands, Spec scale, Spec steps, Spec check) {
  checked(operands, {{"w", kFloat},
                     {"bias", kFloat},
                     {"input_scale", kFloat},
                     {"weight_scale", kFloat},
                     {"result_scale", kFloat}});
  require(scale.type == kFloat && steps.type == kInt && check.type == kFloat,
          "a result has the wrong dtype");
  require(operands[0].shape.count == 2, "the weights must be a matrix");
  const int64_t rows = operands[0].shape[0], columns = operands[0].shape[1], scales = scale.size();
  require(operands[1].size() == columns && steps.size() == columns &&
              operands[3].size() == scales && (scales == 1 || scales == columns) &&
              operands[2].size() == 1 && operands[4].size() == 1 && check.size() == 1,
          "the shapes do not match the weights");
  return {rows, columns, scales};
}

}  // namespace jq
