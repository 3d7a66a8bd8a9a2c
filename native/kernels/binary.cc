// Two quantized inputs in a float mode: dequantize, combine, quantize.
#include "kernels/estimated_binary.h"

namespace jq::JQ_ISA {
namespace {

template <Binary kOperation>
JQ_INLINE F32 combine(F32 a, F32 b) {
  if constexpr (kOperation == Binary::kAdd) return a + b;
  if constexpr (kOperation == Binary::kSubtract) return a - b;
  if constexpr (kOperation == Binary::kMultiply) return a * b;
  if constexpr (kOperation == Binary::kDivide) return a == 0 ? a : a / b;
  if constexpr (kOperation == Binary::kMinimum) return min(a, b);
  if constexpr (kOperation == Binary::kMaximum) return max(a, b);
  if constexpr (kOperation == Binary::kSquaredDifference) return (a - b) * (a - b);
  return a > 0 ? a : a * b;
}

// The usual arithmetic rounds to even, and has finite inputs, from which no NaN comes.
struct FloatFields {
  Dequantizer a, b;
  Divisor divisor;
  F32 lowest_real, highest_real, lowest_step, highest_step;
  I32 zero_point, rounding;

  JQ_INLINE I32 needs_general() const {
    const I32 is_huge = max(a.scale, b.scale) < 0x1p64f ? splat(0) : splat(1);
    return divisor.needs_general() | is_huge |
           (rounding ^ static_cast<int32_t>(Rounding::kHalfEven));
  }

  JQ_INLINE I32 quantize(F32 x, Mode mode) const {
    if (!mode.general) {
      return round_half_even(divisor.divide(clamp(x, lowest_real, highest_real))) + zero_point;
    }
    const F32 quotient = x / divisor.scale;
    const F32 steps =
        clamp(quotient == quotient ? quotient : splat(0.0f), lowest_step, highest_step);
    const I32 rounded =
        rounding == static_cast<int32_t>(Rounding::kHalfEven)   ? round_half_even(steps)
        : rounding == static_cast<int32_t>(Rounding::kHalfAway) ? round_half_away(steps)
                                                                : round_toward_zero(steps);
    return rounded + zero_point;
  }
};

template <Rounding kRounding>
struct FloatPreparation {
  FloatFields fields;

  static JQ_INLINE FloatPreparation prepare(Parameters given, CodeRange range) {
    const Bounds bounds = result_bounds<kRounding>(given, range);
    const F32 scale = result_scale(given);
    const F32 low = to_float(bounds.low - bounds.zero_point);
    const F32 high = to_float(bounds.high - bounds.zero_point);
    return {{Dequantizer::make(given.real(kAScale), given.integer(kAZeroPoint)),
             Dequantizer::make(given.real(kBScale), given.integer(kBZeroPoint)),
             Divisor::make(scale), low * scale, high * scale, low, high, bounds.zero_point,
             splat(static_cast<int32_t>(kRounding))}};
  }
  JQ_INLINE I32 needs_general() const { return fields.needs_general(); }
};

template <Binary kOperation>
struct FloatBinary {
  FloatFields fields;

  JQ_INLINE I32 operator()(I32 a, I32 b, Mode mode) const {
    return fields.quantize(combine<kOperation>(fields.a(a, mode), fields.b(b, mode)), mode);
  }

  // Computes a register of int8 that are not yet clamped, in fewer instructions. It is for the
  // usual arithmetic, and for parameters that fit an estimate, since only those keep the quotients
  // small.
  template <class In>
  JQ_INLINE Bytes of_bytes(Bytes a, Bytes b, uint8_t flip) const {
    // A byte in the low bits of 2^23 makes a float that is the sum of the two.
    constexpr float kBase = 0x1p23f;
    const auto real = [](Bytes codes, const Dequantizer& own, int i) JQ_LAMBDA {
      const Words bytes = widen_bytes(codes ^ static_cast<uint8_t>(kCodes<In>.min), i / 2);
      const I32 bits = join_words(bytes, as_words(bit_cast<I32>(splat(kBase)) >> 16), i % 2);
      return (bit_cast<F32>(bits) - (to_float(own.zero_point - kCodes<In>.min) + kBase)) *
             own.scale;
    };
    I32 steps[4];
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      const F32 x = combine<kOperation>(real(a, fields.a, i), real(b, fields.b, i));
      steps[i] = round_half_even(fields.divisor.divide(x));
    }
    const Words zero_point = as_words(fields.zero_point - flip);
    return pack_to_int8(add_words(pack_to_words(steps[0], steps[1]), zero_point),
                        add_words(pack_to_words(steps[2], steps[3]), zero_point));
  }
};

template <Binary kOperation>
const ElementwiseKernel* select(Type input, Type output, Rounding rounding) {
  return with_binary_types(input, output, [=](auto in, auto out) {
    return with_float_rounding(rounding, [](auto mode) {
      constexpr Rounding kRounding = decltype(mode)::value;
      return binary_kernel<FloatPreparation<kRounding>, FloatBinary<kOperation>, decltype(in),
                           decltype(out), kRounding, kOperation>();
    });
  });
}

}  // namespace

const ElementwiseKernel* select_binary(Binary operation, Type input, Type output,
                                       Rounding rounding) {
  if (operation >= Binary::kXnnpackAdd) return select_xnnpack_binary(operation, input, output);
  if (rounding >= Rounding::kDouble) {
    return select_fixed_point_binary(operation, input, output, rounding);
  }
  constexpr decltype(&select<Binary::kAdd>) kSelectors[] = {select<Binary::kAdd>,
                                                            select<Binary::kSubtract>,
                                                            select<Binary::kMultiply>,
                                                            select<Binary::kDivide>,
                                                            select<Binary::kMinimum>,
                                                            select<Binary::kMaximum>,
                                                            select<Binary::kSquaredDifference>,
                                                            select<Binary::kPrelu>};
  return kSelectors[static_cast<int>(operation)](input, output, rounding);
}

}  // namespace jq::JQ_ISA
