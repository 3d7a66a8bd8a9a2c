// What the stages of the fused kernels share: their windows, and the way from sums to bytes.
#pragma once

#include "plan/constants.h"
#include "plan/stage.h"

namespace jq {

class FusedStage : public Stage {
 public:
  // Margins must not dwarf their image.
  static bool has_room_for_margins(const Windows& windows) {
    const auto padded = [](WindowAxis axis) {
      return 1.0 * axis.padding + axis.size + axis.behind();
    };
    const double area = padded(windows.height) * padded(windows.width);
    return area <= 16.0 * windows.height.size * windows.width.size + 1024;
  }

 protected:
  // Rescaling a sum and storing its byte take about this long.
  static constexpr double kCyclesPerResult = 0.3;

  FusedStage(Kind kind, const Step& step, const ProductPlan& plan, const FusedKernels& kernels)
      : Stage(kind, step.result), windows_(plan.windows), is_signed_(is_signed_byte(step.result)) {
    needs.is_signed = kernels.signed_codes;
    if (!windows_.height.is_pointwise() || !windows_.width.is_pointwise()) needs.windows = windows_;
    const int32_t lowest = plan.input_is_signed ? INT8_MIN : 0;
    needs.padding_code =
        std::clamp(first_of<int32_t>(step["input_zero_point"]), lowest, lowest + UINT8_MAX);
    weight_bytes = plan.depth * columns;
  }

  // Takes the sum of each column's weights. False if the kernels cannot rescale exactly.
  bool prepare_rescaling(const Step& step, const ProductPlan& plan, const FusedKernels& kernels,
                         const std::vector<int32_t>& weight_sums) {
    const Value &weight_scale = step["weight_scale"], &bias = step["bias"];
    const int64_t padded = round_up(columns, kPanelColumns);
    const uint32_t zero_point =
        needs.padding_code + 128 * (plan.input_is_signed - kernels.signed_codes);
    std::vector<float> scales(padded, 1);
    std::vector<int32_t> biases(padded), offsets(padded);
    for (int64_t i = 0; i < columns; ++i) {
      scales[i] = static_cast<const float*>(weight_scale.data)[i % weight_scale.size()];
      biases[i] = static_cast<const int32_t*>(bias.data)[i % bias.size()];
      offsets[i] = -zero_point * weight_sums[i];
    }
    fields_ = AlignedBytes(padded * kColumnFields * sizeof(int32_t));
    return kernels.prepare_stage(
        {first_of<float>(step["input_scale"]), first_of<float>(step["scale"]),
         first_of<float>(step["zero_point"]), plan.low, plan.high, plan.range,
         step.options.rounding, is_signed_, columns, plan.depth * 128 * UINT8_MAX, scales.data(),
         biases.data(), offsets.data()},
        bytes_, reinterpret_cast<int32_t*>(fields_.data()));
  }

  void prepare_storing(const std::optional<ByteMap>& table) {
    const uint8_t to_code = is_signed_ ? 128 : 0;
    bytes_.flip = table ? 0 : to_code ^ output.flip;
    if (!table) return;
    for (int i = 0; i < kByteValues; ++i) table_[i] = (*table)[i ^ to_code] ^ output.flip;
    bytes_.table = table_.data();
  }

  // Takes the packed weights of any plan that has the same kernel and `sizes`, or else packs them.
  void share_weights(const Value& given, const void* kernel, std::vector<int64_t> sizes,
                     int64_t bytes, const std::function<void(uint8_t*)>& pack) {
    sizes.insert(sizes.end(), {reinterpret_cast<intptr_t>(kernel), columns});
    weights_ = arranged_constant(given.digest, sizes, bytes, pack);
  }

  static void store_weight(uint8_t* weights, int64_t index, int size, int8_t weight) {
    if (size == 1) weights[index] = weight;
    if (size == 2) reinterpret_cast<int16_t*>(weights)[index] = weight;
  }

  const Windows windows_;
  SharedBytes weights_;
  ByteStage bytes_;

 private:
  template <class T>
  static T first_of(const Value& constant) {
    return *static_cast<const T*>(constant.data);
  }

  const bool is_signed_;
  AlignedBytes fields_;
  alignas(kCacheLine) ByteMap table_;
};

}  // namespace jq
