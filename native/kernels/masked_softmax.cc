// Softmax of codes plus floats. Its exponentials are integers, whose sum is exact.
#include "kernels/float_row.h"

namespace jq::JQ_ISA {
namespace {

// A mask is clamped to this value, which is so low that adding a logit does not change it.
constexpr float kNever = -0x1p100f;

// About 2^30 * exp(x), for x <= 0. jaxquant/ops/_rows/by_floats.py has the same steps.
JQ_INLINE I32 exponential(F32 x) {
  const F32 exponent = max(x * 1.44269502f, splat(-40.0f));
  const I32 whole = round_half_even(exponent);
  const F32 part = exponent - to_float(whole);
  constexpr float kTerms[] = {0x1.3d0c52p-7f, 0x1.c6b6e4p-5f, 0x1.ebf918p-3f, 0x1.62e428p-1f, 1};
  F32 series = splat(0x1.5c08e4p-10f);
  JQ_UNROLL
  for (const float term : kTerms) series = series * part + term;
  return round_toward_zero(series * bit_cast<F32>((whole + 127 + 30) << 23));
}

}  // namespace

void masked_softmax(const FloatRow& row, Type input, Type output) {
  const int64_t size = row.size;
  float* const logits = static_cast<float*>(row.scratch);
  const float* __restrict addends = row.vectors[0];
  const float step = row.input_scale < 0x1p50f ? row.input_scale : 0x1p50f;
  with_codes(row, input, [&](const auto* __restrict codes) JQ_LAMBDA {
    for (int64_t i = 0; i < size; ++i) {
      const float addend = addends[i] > kNever ? addends[i] : kNever;
      logits[i] = codes[i] * step + (addend < -kNever ? addend : -kNever);
    }
  });
  for (int i = 0; i < kStep; ++i) logits[size + i] = 2 * kNever;
  F32 lanes = splat(2 * kNever);
  for (int64_t at = 0; at < size; at += kLanes) lanes = max(lanes, load(logits + at));
  lanes = fold_lanes(lanes, [](F32 a, F32 b) JQ_LAMBDA { return max(a, b); });
  const F32 greatest = splat(load_as<float>(&lanes));
  for (int64_t at = 0; at < size; at += kLanes) {
    store_as(logits + at, exponential(load(logits + at) - greatest));
  }
  uint64_t sum = 0;
  for (int64_t i = 0; i < size; ++i) sum += load_as<uint32_t>(logits + i);
  const F32 reciprocal = splat(static_cast<float>(1.0 / sum));
  store_row(row, output,
            [&](int64_t at) JQ_LAMBDA { return to_float(load_as<I32>(logits + at)) * reciprocal; });
}

}  // namespace jq::JQ_ISA
