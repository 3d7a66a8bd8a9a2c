// The one rounding that takes exact sums of codes to averages, or to sums with other parameters.
#include "kernels/elementwise.h"
#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

enum { kSummands, kDivisor, kInputScale, kInputZeroPoint, kScale, kZeroPoint };

// Gives what `copies` of the input's zero point add to a sum.
JQ_INLINE I32 zero_point_term(Parameters given, U32 copies) {
  return bit_cast<I32>(copies * bit_cast<U32>(given.integer(kInputZeroPoint)));
}

// Rescales the centred sum by a multiplier that takes in the division.
template <Rounding kRounding, bool = kIsFixedPoint<kRounding>>
struct SumRounder : OutputStage<kRounding> {
  static JQ_INLINE SumRounder prepare(Parameters given, CodeRange range) {
    const auto m = ratio_as_multiplier(given.real(kInputScale), splat(1.0f), given.real(kScale));
    int32_t value[kLanes], shift[kLanes], divisor[kLanes];
    store_as(value, m.value), store_as(shift, m.shift);
    store_as(divisor, max(given.integer(kDivisor), splat(1)));
    for (int i = 0; i < kLanes; ++i) {
      // The multiplier is shifted left first, so that it keeps its bits.
      const int bits = 31 - __builtin_clz(divisor[i]), room = kMaxShift - shift[i];
      const int extra = bits < room ? bits : room;
      value[i] = (static_cast<uint64_t>(value[i]) << extra) / divisor[i];
      shift[i] += extra;
    }
    return {OutputStage<kRounding>::make(
        zero_point_term(given, -bit_cast<U32>(given.integer(kSummands))),
        {load(value), load(shift)}, nearest_code(given.real(kZeroPoint), range), splat(range.min),
        splat(range.max))};
  }
};

// Takes total * above / (count * below) in float64, as a float that every mode rounds alike.
__attribute__((noinline)) F32 exact_steps(I32 total, F32 above, I32 count, F32 below) {
  constexpr double kHalfSpacing = 0x1.8p51;  // The doubles around it are the multiples of one half.
  int32_t totals[kLanes], counts[kLanes];
  float up[kLanes], down[kLanes], halves[kLanes], rests[kLanes];
  store_as(totals, total), store_as(counts, count), store_as(up, above), store_as(down, below);
  JQ_ROLLED
  for (int i = 0; i < kLanes; ++i) {
    const double top = totals[i] * double{up[i]}, bottom = counts[i] * double{down[i]};
    const double x = top * (1 / bottom), half = x + kHalfSpacing - kHalfSpacing;
    halves[i] = half;
    rests[i] = (half * bottom == top ? half : x) - half;
  }
  const F32 half = load(halves), rest = load(rests);
  return rest > 0 ? half + 0.25f : rest < 0 ? half - 0.25f : half == half ? half : splat(0.0f);
}

// Rounds (sum + bias) * above / (count * below), and adds the zero point. With unchanged parameters
// it is the raw codes that are averaged, so the bias only counts padding, and nothing is added.
template <Rounding kRounding>
struct SumRounder<kRounding, false> {
  I32 bias, count, zero_point, misfit;
  F32 above, below, low, high;
  Divisor divisor;

  static JQ_INLINE SumRounder prepare(Parameters given, CodeRange range) {
    const I32 count = max(given.integer(kDivisor), splat(1)), zero = splat(0);
    const I32 code = nearest_code(given.real(kZeroPoint), range);
    const F32 above = given.real(kInputScale), below = given.real(kScale), n = to_float(count);
    const I32 offset = given.integer(kInputZeroPoint);
    const auto is_raw = (above == below) & (offset == code);
    const I32 zero_point = is_raw ? zero : code;
    const U32 copies =
        bit_cast<U32>(is_raw ? count : zero) - bit_cast<U32>(given.integer(kSummands));
    // Beyond these bounds on the divisor, every total but zero saturates, or none reaches a code.
    const F32 wanted = n * (below / above),
              d = wanted > 0x1p-30f ? min(wanted, splat(0x1p60f)) : splat(0x1p-30f);
    const F32 low = to_float(range.min - zero_point) - 0.25f,
              high = to_float(range.max - zero_point) + 0.25f;
    // If the scales differ by a power of two, and the totals are below 2^23, the float32 quotient
    // is on a tie only where the true one is.
    const I32 fractions_differ = (bit_cast<I32>(above) ^ bit_cast<I32>(below)) & 0x7fffff;
    const F32 greatest = max(n, d) * max(max(-low, high), splat(1.0f));
    const auto is_quick = (fractions_differ == 0) & (d == wanted) & (greatest < 0x1p23f);
    return {zero_point_term(given, copies),
            count,
            zero_point,
            is_quick ? zero : splat(1),
            is_raw ? splat(1.0f) : above,
            is_raw ? splat(1.0f) : below,
            low,
            high,
            Divisor::make(d)};
  }
  JQ_INLINE I32 needs_general() const { return misfit; }

  JQ_INLINE I32 operator()(I32 sum, Mode mode) const {
    const I32 total = wrapping_add(sum, bias);
    if (!mode.general) {
      const F32 kept = clamp(to_float(total), low * divisor.scale, high * divisor.scale);
      return round<kRounding>(divisor.divide(kept)) + zero_point;
    }
    // The estimate's seven roundings err by less than 2^-20, so it fails only that near a tie.
    const F32 estimate = clamp(to_float(total) * divisor.reciprocal, low, high);
    const I32 steps = round<kRounding>(estimate * (1 - 0x1p-20f));
    if (!any(steps ^ round<kRounding>(estimate * (1 + 0x1p-20f)))) return steps + zero_point;
    return round<kRounding>(clamp(exact_steps(total, above, count, below), low, high)) + zero_point;
  }
};

}  // namespace

const ElementwiseKernel* select_round_sums(Type output, Rounding rounding) {
  return with_output_code(output, [=](auto out) {
    return with_rounding(rounding, [](auto mode) {
      return &kElementwise<SumRounder<decltype(mode)::value>, int32_t, decltype(out)>;
    });
  });
}

}  // namespace jq::JQ_ISA
