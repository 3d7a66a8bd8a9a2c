// The scale with which a layer quantizes its weights, and its bias in steps of that scale.
// jaxquant/_convert/weight_scale.py defines them.
#pragma once

#include <cmath>

#include "runtime/tensor.h"

namespace jq {

struct WeightScaleOperands {
  Tensor weights, bias, input_scale, weight_scale, result_scale;
};

struct WeightScalePlan {
  int64_t rows, columns, scales;
  const float *weights, *biases, *given_scales;
  float input_scale, result_scale;

  // `check` becomes NaN if a weight or a bias is not finite, and else zero.
  void run(float* scale, int32_t* steps, float* check) const {
    constexpr int64_t kStrip = 256;  // The columns whose bits are gathered in one pass.
    constexpr int32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000, kLeastNormal = 0x00800000;
    const auto finish = [&](int64_t index, int32_t greatest, float bias) {
      const float fitting = result_scale / (128 * input_scale);
      const float chosen = given_scales[index], least = bias * 0x1p-30f / input_scale;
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
        const float* line = weights + row * columns + first;
        for (int64_t i = 0; i < count; ++i) {
          greatest[i] = std::max(greatest[i], __builtin_bit_cast(int32_t, line[i]) & kMagnitude);
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        const float bias = std::abs(biases[first + i]);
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
      const float count = std::nearbyint(biases[column] / step);
      steps[column] = std::isnan(count) ? 0 : std::clamp(count, -kMaxSteps, kMaxSteps);
    }
  }
};

inline WeightScalePlan prepare_weight_scale(const WeightScaleOperands& given, Spec scale,
                                            Spec steps, Spec check) {
  require(scale.type == kFloat && steps.type == kInt && check.type == kFloat,
          "a result has the wrong dtype");
  const Shape shape = given.weights.shape;
  require(shape.count == 2, "the weights must be a matrix");
  const int64_t columns = shape.back(), scales = scale.size();
  require(given.bias.size() == columns && steps.size() == columns &&
              given.weight_scale.size() == scales && (scales == 1 || scales == columns) &&
              given.input_scale.size() == 1 && given.result_scale.size() == 1 && check.size() == 1,
          "the shapes do not match the weights");
  const auto floats = [](Tensor operand) { return static_cast<const float*>(operand.data); };
  return {shape[0],
          columns,
          scales,
          floats(given.weights),
          floats(given.bias),
          floats(given.weight_scale),
          *floats(given.input_scale),
          *floats(given.result_scale)};
}

}  // namespace jq
