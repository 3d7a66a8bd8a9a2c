// Add, subtract and multiply of bytes, as XNNPACK computes them. See
// jaxquant/ops/_elementwise/binary_primitive.py.
#include "kernels/binary.h"
#include "kernels/fixed_point_sum.h"

namespace jq::JQ_ISA {
namespace {

// The greater of the two multipliers has 21 bits, and the sum is rounded once.
template <class Code, bool kSubtracts>
struct XnnpackSum {
  using Builtin = Sum<Rounding::kDouble, Code, kSubtracts>;

  I32 a_factor, b_factor, offset, low, high, zero_point;
  I32 shift;  // Zero where XNNPACK declines the scales, and LiteRT's own kernel serves.
  Builtin builtin;

  static JQ_INLINE XnnpackSum prepare(Parameters given, CodeRange range) {
    const F32 a = given.real(kAScale) / given.real(kScale),
              b = given.real(kBScale) / given.real(kScale);
    const auto fits = (a >= 0x1p-10f) & (a < 256.0f) & (b >= 0x1p-10f) & (b < 256.0f);
    const F32 one = splat(1.0f), ratios[] = {fits ? a : one, fits ? b : one};
    const I32 shift = 127 + 20 - (bit_cast<I32>(max(ratios[0], ratios[1])) >> 23);
    const I32 a_factor = round_half_even(ratios[0] * power_of_two(shift));
    const I32 b_factor = round_half_even(ratios[1] * power_of_two(shift)) * (kSubtracts ? -1 : 1);
    const I32 offset = (splat(1) << (shift - 1)) -
                       a_factor * clamp(given.integer(kAZeroPoint), kCodes<Code>) -
                       b_factor * clamp(given.integer(kBZeroPoint), kCodes<Code>);
    const Bounds bounds = result_bounds<Rounding::kDouble>(given, range);
    return {a_factor,
            b_factor,
            offset,
            bounds.low,
            bounds.high,
            bounds.zero_point,
            fits ? shift : splat(0),
            Builtin::prepare(given, range)};
  }
  JQ_INLINE I32 needs_general() const { return shift == 0 ? splat(1) : splat(0); }
  JQ_INLINE I32 operator()(I32 a, I32 b, Mode mode) const {
    const I32 code =
        clamp(((a * a_factor + b * b_factor + offset) >> shift) + zero_point, low, high);
    if (!mode.general) return code;
    return shift == 0 ? builtin(a, b, mode) : code;
  }
};

template <class Code>
struct XnnpackProduct {
  I32 a_zero_point, b_zero_point;
  F32 factor, low, high;
  I32 zero_point;

  static JQ_INLINE XnnpackProduct prepare(Parameters given, CodeRange range) {
    const Bounds bounds = result_bounds<Rounding::kDouble>(given, range);
    return {clamp(given.integer(kAZeroPoint), kCodes<Code>),
            clamp(given.integer(kBZeroPoint), kCodes<Code>),
            product_ratio<Rounding::kHalfEven>(given.real(kAScale), given.real(kBScale),
                                               given.real(kScale)),
            to_float(bounds.low - bounds.zero_point),
            to_float(bounds.high - bounds.zero_point),
            bounds.zero_point};
  }
  JQ_INLINE I32 needs_general() const { return splat(0); }
  JQ_INLINE I32 operator()(I32 a, I32 b, Mode) const {
    const F32 steps = to_float((a - a_zero_point) * (b - b_zero_point)) * factor;
    return round_half_even(clamp(steps, low, high)) + zero_point;
  }
};

template <class Op, class In>
constexpr const ElementwiseKernel* kOfBytes = &kBinary<Op, Op, In, uint8_t>;

template <class In>
const ElementwiseKernel* select(Binary operation) {
  return operation == Binary::kXnnpackAdd        ? kOfBytes<XnnpackSum<In, false>, In>
         : operation == Binary::kXnnpackSubtract ? kOfBytes<XnnpackSum<In, true>, In>
                                                 : kOfBytes<XnnpackProduct<In>, In>;
}

}  // namespace

const ElementwiseKernel* select_xnnpack_binary(Binary operation, Type input, Type output) {
  if (input > Type::kUint8 || output > Type::kUint8) return nullptr;
  return input == Type::kInt8 ? select<int8_t>(operation) : select<uint8_t>(operation);
}

}  // namespace jq::JQ_ISA
