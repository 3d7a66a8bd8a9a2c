// Prepares a ByteStage.
#include "kernels/fused/stage.h"

#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

// Calls visit(column, bias, multiplier, shift).
template <class Visit>
void for_each_column(const StageParameters& given, Visit visit) {
  for (int64_t first = 0; first < given.columns; first += kLanes) {
    const Multiplier m = ratio_as_multiplier(splat(given.input_scale),
                                             load(given.weight_scales + first), splat(given.scale));
    int32_t multipliers[kLanes], shifts[kLanes];
    store_as(multipliers, m.value), store_as(shifts, m.value == 0 ? splat(1) : m.shift);
    for (int lane = 0; lane < kLanes && first + lane < given.columns; ++lane) {
      visit(first + lane, given.biases[first + lane], multipliers[lane], shifts[lane]);
    }
  }
}

// The fields after the first are the mode's ratio, word for word.
template <Rounding kRounding>
bool prepare_ratios(const StageParameters& given, int32_t* fields) {
  for (int64_t first = 0; first < given.columns; first += kLanes) {
    const auto ratio = product_ratio<kRounding>(
        splat(given.input_scale), load(given.weight_scales + first), splat(given.scale));
    int32_t* to = fields + first_field(first);
    store_as(to, wrapping_add(load(given.biases + first), load(given.offsets + first)));
    for (unsigned at = 0; at < sizeof ratio; at += sizeof(I32)) {
      store_as(to += kPanelColumns, load_as<I32>(reinterpret_cast<const char*>(&ratio) + at));
    }
  }
  bool fits = true;  // No biased sum may leave an int32.
  for (int64_t i = 0; i < given.columns; ++i) {
    fits &= given.biases[i] > -(1 << 30) && given.biases[i] < 1 << 30;
  }
  return fits;
}

}  // namespace

bool prepare_stage(const StageParameters& given, ByteStage& stage, int32_t* fields) {
  const bool is_half_even = given.rounding == Rounding::kHalfEven;
  if (given.reach >= 1 << 30) return false;
  const auto bounds_in = [&](auto mode) JQ_LAMBDA {
    return activation_bounds<decltype(mode)::value>(splat(given.low), splat(given.high),
                                                    splat(given.scale), splat(given.zero_point),
                                                    given.range);
  };
  const Bounds bounds = is_half_even ? bounds_in(RoundingTag<Rounding::kHalfEven>{})
                                     : bounds_in(RoundingTag<Rounding::kDouble>{});
  const auto unsigned_code = [&](I32 code) JQ_LAMBDA -> uint8_t {
    return load_as<int32_t>(&code) + (given.is_signed ? 128 : 0);
  };
  stage = {given.rounding,
           true,
           unsigned_code(bounds.zero_point),
           unsigned_code(bounds.low),
           unsigned_code(bounds.high),
           0,
           nullptr,
           fields};
  if (stage.low > stage.high) return false;
  if (is_half_even) return prepare_ratios<Rounding::kHalfEven>(given, fields);
  if (given.rounding == Rounding::kFloat64)
    return prepare_ratios<Rounding::kFloat64>(given, fields);
  // Where the clamp takes all negative results, their ties do not matter.
  if (given.rounding == Rounding::kDouble && stage.low >= stage.zero_point) {
    stage.rounding = Rounding::kDoubleUp;
  }
  bool fits = true;
  for_each_column(given, [&](int64_t, int64_t bias, int32_t multiplier, int32_t shift) JQ_LAMBDA {
    const int64_t most = (bias < 0 ? -bias : bias) + given.reach;
    if (shift < (stage.rounding == Rounding::kSingle)) return void(fits = false);
    // Neither the biased sum nor its product, with half a step added, may leave an int32.
    const int64_t product = most * multiplier >> 31;
    fits &=
        (multiplier == 0 || most < INT32_MAX) && product + (int64_t{1} << shift >> 1) < INT32_MAX;
    // With a shift of up to 15, a sum of 2^24 is at least 256 steps.
    stage.has_small_sums &= (most <= 1 << 24 || shift <= 15) && product >> shift < 1 << 29;
  });
  if (!fits) return false;
  for_each_column(given,
                  [&](int64_t column, int64_t bias, int32_t multiplier, int32_t shift) JQ_LAMBDA {
                    uint32_t made[kColumnFields] = {};
                    make_column_fields(stage, bias, multiplier, shift, made);
                    made[0] += given.offsets[column];
                    for (int i = 0; i < kColumnFields; ++i)
                      fields[first_field(column) + i * kPanelColumns] = made[i];
                  });
  return true;
}

}  // namespace jq::JQ_ISA
