// The sum or product of two bytes, in any mode, is within a known distance of a cheaper function of
// their codes. That estimate gives the result wherever it is not so near a tie.
//
// An estimate is in fixed point, and has that distance added. So it is in doubt only if its
// fraction is below `band`, which is twice the distance, or a whole step for parameters that do not
// fit.
#pragma once

#include <type_traits>

#include "bytes.h"
#include "kernels/binary.h"

namespace jq::JQ_ISA {

// With such parameters, no exact step overflows, underflows or clamps.
JQ_INLINE auto is_plain(F32 scale) { return (scale > 0x1p-40f) & (scale < 0x1p40f); }
template <class In>
JQ_INLINE auto is_plain(F32 scale, I32 zero_point) {
  return is_plain(scale) & (zero_point == clamp(zero_point, kCodes<In>));
}

struct SumEstimate {
  static constexpr int kBits = 20;
  U32 a_factor, b_factor, offset;
  I32 band;

  template <class In, Rounding kRounding, Binary kOperation>
  static JQ_INLINE SumEstimate make(Parameters given, I32 zero_point) {
    constexpr int32_t kMiddle = kCodes<In>.min + 128;
    const F32 scale = result_scale(given);
    // Greater ratios could overflow, and truncation has its ties elsewhere.
    const F32 ratios = given.real(kAScale) / scale + given.real(kBScale) / scale;
    const auto fits = (ratios < (kRounding == Rounding::kTowardZero ? 0.0f : 6.9f)) &
                      is_plain(scale) &
                      is_plain<In>(given.real(kAScale), given.integer(kAZeroPoint)) &
                      is_plain<In>(given.real(kBScale), given.integer(kBZeroPoint));
    // In units of the last bit, the exact steps round by less than this.
    const F32 rounding = kIsFixedPoint<kRounding> ? 4.0f + 8.0f * ratios : 34.0f + 16.0f * ratios;
    I32 margin = round_toward_zero(fits ? rounding : splat(0.0f)) + 1;
    U32 factors[2], offset = bit_cast<U32>(zero_point * (1 << kBits) + (1 << (kBits - 1)));
    for (int i = 0; i < 2; ++i) {
      const Term term = make_term(
          fits ? given.real(i ? kBScale : kAScale) : splat(0.0f), fits ? scale : splat(1.0f),
          kMiddle - clamp(given.integer(i ? kBZeroPoint : kAZeroPoint), kCodes<In>));
      const uint32_t sign = i == 1 && kOperation == Binary::kSubtract ? -1 : 1;
      factors[i] = bit_cast<U32>(term.factor) * sign;
      offset += bit_cast<U32>(term.at_middle) * sign - factors[i] * static_cast<uint32_t>(kMiddle);
      margin += term.error;
    }
    return {factors[0], factors[1], offset + bit_cast<U32>(margin),
            fits ? 2 * margin : splat(1 << kBits)};
  }

  // One input's part. It is right at the middle code, from which no other is more than 128 away.
  struct Term {
    I32 factor, at_middle, error;
  };
  static JQ_INLINE Term make_term(F32 input_scale, F32 scale, I32 middle) {
    float above[kLanes], below[kLanes];
    int32_t middles[kLanes], factors[kLanes], errors[kLanes];
    store_as(above, input_scale), store_as(below, scale), store_as(middles, middle);
    JQ_ROLLED
    for (int i = 0; i < kLanes; ++i) {
      const double ratio = double{above[i]} / double{below[i]} * (1 << kBits);
      factors[i] = static_cast<int32_t>(ratio + 0.5);
      errors[i] = static_cast<int32_t>(128 * __builtin_fabs(ratio - factors[i])) + 2;
      middles[i] = static_cast<int32_t>(middles[i] * ratio);
    }
    return {load(factors), load(middles), load(errors)};
  }

  JQ_INLINE I32 operator()(I32 a, I32 b) const {
    return bit_cast<I32>(bit_cast<U32>(a) * a_factor + bit_cast<U32>(b) * b_factor + offset);
  }
  static JQ_INLINE I32 whole_part(I32 estimate) { return estimate >> kBits; }
};

// Between 1024 and 2048, the bits of a float are a number in fixed point. Beyond, they saturate.
template <bool kTiesAway>
struct ProductEstimate {
  static constexpr int kBits = 13;
  static constexpr float kMiddle = 1536, kUnit = 1.0f / (1 << kBits);
  I32 a_zero_point, b_zero_point;
  F32 ratio, offset, negative_offset;
  I32 band;

  template <class In, Rounding kRounding, Binary>
  static JQ_INLINE ProductEstimate make(Parameters given, I32 zero_point) {
    const F32 a = given.real(kAScale), b = given.real(kBScale), scale = result_scale(given);
    const I32 a_zero_point = given.integer(kAZeroPoint), b_zero_point = given.integer(kBZeroPoint);
    const auto fits = is_plain<In>(a, a_zero_point) & is_plain<In>(b, b_zero_point) &
                      is_plain(scale) & (a * b < 16 * scale);
    // The first of two roundings moves the ties of the second.
    F32 nudge = splat(0.0f);
    if constexpr (kRounding == Rounding::kDouble || kRounding == Rounding::kDoubleUp) {
      const I32 shift = ratio_as_multiplier(a, b, scale).shift;
      nudge = shift > 0 ? power_of_two(-1 - shift) : nudge;
    }
    // A result below 256 is rounded at most seven times, here and in the exact steps, each time by
    // an eighth of a unit. The offset and the sum are rounded by half a unit each.
    constexpr int32_t kMargin = 2;
    const F32 offset = to_float(zero_point) + (kMiddle + 0.5f + kMargin * kUnit);
    return {clamp(a_zero_point, kCodes<In>),
            clamp(b_zero_point, kCodes<In>),
            fits ? a * b / scale : splat(0.0f),
            offset + nudge,
            offset - nudge,
            fits ? splat(kRounding == Rounding::kTowardZero ? 1 << kBits : 2 * kMargin)
                 : splat(1 << kBits)};
  }
  JQ_INLINE I32 operator()(I32 a, I32 b) const {
    const I32 product = (a - a_zero_point) * (b - b_zero_point);
    const F32 x = to_float(product),
              addend = kTiesAway ? (product < 0 ? negative_offset : offset) : offset;
    return bit_cast<I32>(kHasFma ? multiply_add(x, ratio, addend) : x * ratio + addend);
  }
  static JQ_INLINE I32 whole_part(I32 estimate) {
    return (estimate >> kBits) - (bit_cast<int32_t>(kMiddle) >> kBits);
  }
};

// The fields of an operation, and after them those of its estimate.
template <class Exact, class Estimate>
struct Estimated {
  Exact exact;
  Estimate estimate;
  I32 low, high;

  JQ_INLINE I32 needs_general() const { return exact.needs_general(); }
};

template <class Prepared, class Estimate, class In, Rounding kRounding, Binary kOperation>
struct EstimatedPreparation : Estimated<Prepared, Estimate> {
  static JQ_INLINE EstimatedPreparation prepare(Parameters given, CodeRange range) {
    const Bounds bounds = result_bounds<kRounding>(given, range);
    return {{Prepared::prepare(given, range),
             Estimate::template make<In, kRounding, kOperation>(given, bounds.zero_point),
             bounds.low, bounds.high}};
  }
};

// Estimates whole registers of bytes from `at` on, and returns where the first doubt or the end is.
template <class Exact, class Estimate, class In>
JQ_INLINE int64_t estimate_from(const Tile& tile, int64_t row, int64_t at, int64_t end) {
  const auto op = load_row<Estimated<Exact, Estimate>>(*tile.fields, row);
  const uint8_t flip = tile.range.min < 0 ? 128 : 0;
  const Bytes low = Bytes{} + static_cast<uint8_t>(load_as<int32_t>(&op.low) + flip);
  const Bytes high = Bytes{} + static_cast<uint8_t>(load_as<int32_t>(&op.high) + flip);
  for (; at + int64_t{sizeof(Bytes)} <= end; at += sizeof(Bytes)) {
    I32 inputs[2][4], codes[4], least = splat(INT32_MAX);
    JQ_UNROLL
    for (int i = 0; i < 2; ++i) {
      const In* from = static_cast<const In*>(tile.input[i]) + at;
      prefetch_step(from);
      JQ_UNROLL
      for (int k = 0; k < 4; k += kUnroll) load_step(from + k * kLanes, inputs[i] + k);
    }
    JQ_UNROLL
    for (int k = 0; k < 4; ++k) {
      const I32 estimate = op.estimate(inputs[0][k], inputs[1][k]);
      const I32 fraction = estimate & ((1 << Estimate::kBits) - 1);
      least = k == 0 ? fraction : min(least, fraction);
      codes[k] = Estimate::whole_part(estimate);
    }
    if (__builtin_expect(any_negative(least - op.estimate.band), false)) break;
    const Bytes bytes = pack_bytes(codes, flip), raised = bytes < low ? low : bytes;
    store_as(static_cast<uint8_t*>(tile.output) + at, (raised > high ? high : raised) ^ flip);
  }
  return at;
}

// Apart from the estimate's loop, so that it takes none of its registers.
template <class Exact, class In>
__attribute__((noinline)) void compute_exactly(const Tile& tile, int64_t row, int64_t at,
                                               int64_t end) {
  const Exact op = load_row<Exact>(*tile.fields, row);
  for (; at < end; at += kStep) {
    map_step<2, In, uint8_t>(tile, at, {tile.range, false}, [&](int) JQ_LAMBDA { return op; });
  }
}

template <class Exact, class Estimate, class In>
void estimate_by_row(const Tile& shared) {
  if (shared.general || shared.period < 4 * int64_t{sizeof(Bytes)})
    return by_row<Exact, In, uint8_t, 2>(shared);
  const Tile tile = shared;  // a copy, which stores of bytes cannot alias
  for_each_row(tile, [&](int64_t row, int64_t at, int64_t end) JQ_LAMBDA {
    // Simple ratios have many ties. So while doubts come soon, ever more is computed exactly.
    for (int64_t span = sizeof(Bytes); at < end;) {
      const int64_t stop = estimate_from<Exact, Estimate, In>(tile, row, at, end);
      span = stop - at < 2 * int64_t{sizeof(Bytes)} ? 2 * span : sizeof(Bytes);
      at = stop + span < end ? stop + span : end;
      compute_exactly<Exact, In>(shared, row, stop, at);
    }
  });
}

// The kernel of `Exact`, with an estimate in front of it if there is one for these types.
template <class Prepared, class Exact, class In, class Out, Rounding kRounding, Binary kOperation>
const ElementwiseKernel* binary_kernel() {
  if constexpr (sizeof(In) == 1 && kOperation <= Binary::kMultiply) {
    using Estimate =
        std::conditional_t<kOperation == Binary::kMultiply,
                           ProductEstimate<kRounding == Rounding::kDouble>, SumEstimate>;
    static constexpr ElementwiseKernel kKernel = {
        prepare<EstimatedPreparation<Prepared, Estimate, In, kRounding, kOperation>>,
        estimate_by_row<Exact, Estimate, In>, by_lane<Exact, In, Out, 2>};
    return &kKernel;
  } else {
    return &kBinary<Prepared, Exact, In, Out>;
  }
}

}  // namespace jq::JQ_ISA
