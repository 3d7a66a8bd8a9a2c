// What the kernels of two quantized inputs share.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {

// The parameters. The result is multiplied by `kFactor`, and clamped to the reals `kLow`, `kHigh`.
enum { kAScale, kAZeroPoint, kBScale, kBZeroPoint, kScale, kZeroPoint, kFactor, kLow, kHigh };

template <Rounding kRounding>
JQ_INLINE Bounds result_bounds(Parameters given, CodeRange range) {
  return activation_bounds<kRounding>(given.real(kLow), given.real(kHigh), given.real(kScale),
                                      given.real(kZeroPoint), range);
}

JQ_INLINE F32 result_scale(Parameters given) {
  return clamp(given.real(kScale) / given.real(kFactor), splat(0x1p-125f), splat(0x1p126f));
}

// A sum of bytes in any mode is within a known distance of one linear function of the two codes.
// That function, in fixed point, gives the result wherever it is not so near a tie.
struct SumEstimate {
  static constexpr int kBits = 20;
  U32 a_factor, b_factor, offset;
  I32 band, low, high;

  template <Rounding kRounding>
  static JQ_INLINE SumEstimate make(Parameters given, CodeRange range, bool subtracts) {
    const Bounds bounds = result_bounds<kRounding>(given, range);
    const F32 a = given.real(kAScale) / result_scale(given),
              b = given.real(kBScale) / result_scale(given);
    // Greater ratios could overflow, and truncation has its ties elsewhere.
    const auto fits =
        (a + b < (kRounding == Rounding::kTowardZero ? 0.0f : 6.9f)) & (a > 0) & (b > 0);
    const auto factor = [&](F32 ratio) JQ_LAMBDA {
      return round_toward_zero((fits ? ratio : splat(0.0f)) * float{1 << kBits} + 0.5f);
    };
    // In units of the last bit, a factor is off by 1/2 + 3/16 of its ratio, which a centred code
    // multiplies by up to 255. The exact steps round by less than 64 times the ratios.
    const I32 margin = 260 + ((factor(a) + factor(b)) >> (kBits - 7));
    const U32 a_factor = bit_cast<U32>(factor(a)),
              b_factor = bit_cast<U32>(subtracts ? -factor(b) : factor(b));
    const U32 offset =
        bit_cast<U32>(bounds.zero_point * (1 << kBits) + (1 << (kBits - 1)) + margin) -
        bit_cast<U32>(given.integer(kAZeroPoint)) * a_factor -
        bit_cast<U32>(given.integer(kBZeroPoint)) * b_factor;
    return {a_factor,   b_factor,   offset, fits ? 2 * margin : splat(1 << kBits),
            bounds.low, bounds.high};
  }
  JQ_INLINE I32 operator()(I32 a, I32 b, I32& doubt) const {
    const I32 sum =
        bit_cast<I32>(bit_cast<U32>(a) * a_factor + bit_cast<U32>(b) * b_factor + offset);
    doubt |= (sum & ((1 << kBits) - 1)) - band;
    return clamp(sum >> kBits, low, high);
  }
};

// Puts the estimate in front of an operation, or of its preparation.
template <class Exact, Rounding kRounding = Rounding::kHalfEven, bool kSubtracts = false>
struct Estimated {
  SumEstimate estimate;
  Exact exact;

  static JQ_INLINE Estimated prepare(Parameters given, CodeRange range) {
    return {SumEstimate::make<kRounding>(given, range, kSubtracts), Exact::prepare(given, range)};
  }
  JQ_INLINE I32 needs_general() const { return exact.needs_general(); }
  JQ_INLINE I32 operator()(I32 a, I32 b, Mode mode) const { return exact(a, b, mode); }
};
template <class Exact, Rounding kRounding, bool kSubtracts>
constexpr bool kHasEstimate<Estimated<Exact, kRounding, kSubtracts>> = true;

// The few combinations of types that have kernels.
template <class Choose>
const ElementwiseKernel* with_binary_types(Type input, Type output, Choose choose) {
  const bool to_bytes = output == Type::kInt8 || output == Type::kUint8;
  return input == Type::kInt8 && to_bytes                  ? choose(int8_t{}, uint8_t{})
         : input == Type::kUint8 && to_bytes               ? choose(uint8_t{}, uint8_t{})
         : input == Type::kInt16 && output == Type::kInt16 ? choose(int16_t{}, uint16_t{})
                                                           : nullptr;
}

// Operations that differ only in how they are `Prepared` share the loops of one `Op`.
template <class Prepared, class Op, class In, class Out>
constexpr ElementwiseKernel kBinary = {prepare<Prepared>, by_row<Op, In, Out, 2>,
                                       by_lane<Op, In, Out, 2>};

const ElementwiseKernel* select_fixed_point_binary(Binary, Type input, Type output, Rounding);

}  // namespace jq::JQ_ISA
