// Prepares a ByteStage.
#include "kernels/fused/stage.h"

#include "kernels/rescale.h"

namespace jq::JQ_ISA {

bool prepare_stage(const StageParameters& given, ByteStage& stage, int32_t* fields) {
  if (given.rounding < Rounding::kDouble || given.reach >= 1 << 30) return false;
  const F32 scale = splat(given.scale);
  const Bounds bounds = activation_bounds<Rounding::kDouble>(
      splat(given.low), splat(given.high), scale, splat(given.zero_point), given.range);
  const auto unsigned_code = [&](I32 code) JQ_LAMBDA -> uint8_t {
    return load_as<int32_t>(&code) + (given.is_signed ? 128 : 0);
  };
  stage = {given.rounding,
           unsigned_code(bounds.zero_point),
           unsigned_code(bounds.low),
           unsigned_code(bounds.high),
           0,
           nullptr,
           fields};
  if (stage.low > stage.high) return false;
  // Where the clamp takes all negative results, their ties do not matter.
  if (given.rounding == Rounding::kDouble && stage.low >= stage.zero_point) {
    stage.rounding = Rounding::kDoubleUp;
  }
  for (int64_t first = 0; first < given.columns; first += kLanes) {
    const Multiplier m =
        ratio_as_multiplier(splat(given.input_scale), load(given.weight_scales + first), scale);
    int32_t multipliers[kLanes], shifts[kLanes];
    store_as(multipliers, m.value), store_as(shifts, m.shift);
    for (int lane = 0; lane < kLanes && first + lane < given.columns; ++lane) {
      const int64_t column = first + lane, bias = given.biases[column];
      const int32_t multiplier = multipliers[lane], shift = multiplier == 0 ? 1 : shifts[lane];
      const int64_t most = (bias < 0 ? -bias : bias) + given.reach;
      // Neither the biased sum nor its product, with half a step added, may leave an int32.
      if (shift < (stage.rounding == Rounding::kSingle) || (multiplier != 0 && most >= INT32_MAX) ||
          (most * multiplier >> 31) + (int64_t{1} << shift >> 1) >= INT32_MAX) {
        return false;
      }
      uint32_t made[kColumnFields] = {};
      make_column_fields(stage.rounding, bias, multiplier, shift, made);
      made[0] += given.offsets[column];
      for (int i = 0; i < kColumnFields; ++i) {
        fields[first_field(column) + i * kPanelColumns] = made[i];
      }
    }
  }
  return true;
}

}  // namespace jq::JQ_ISA
