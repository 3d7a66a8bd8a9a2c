// The sum or product of two bytes, in any mode, is within a known distance of a cheaper function of
// their codes. That estimate gives the result wherever it is not so near a tie.
//
// An estimate is in fixed point, and has that distance added. So it is in doubt only if its
// fraction is below `band`, which spans twice the distance. It gives int8, so the zero point of an
// unsigned result comes less 128.
#pragma once

#include "kernels/binary_parameters.h"
#include "words.h"

namespace jq::JQ_ISA {

// The band for parameters that do not fit.
constexpr int32_t kAlwaysInDoubt = UINT16_MAX;

// With such parameters, no exact step overflows, underflows or clamps.
JQ_INLINE auto is_plain(F32 scale) { return (scale > 0x1p-40f) & (scale < 0x1p40f); }
template <class In>
JQ_INLINE auto are_plain(Parameters given) {
  const I32 a = given.integer(kAZeroPoint), b = given.integer(kBZeroPoint);
  return is_plain(given.real(kAScale)) & is_plain(given.real(kBScale)) &
         is_plain(result_scale(given)) & (a == clamp(a, kCodes<In>)) & (b == clamp(b, kCodes<In>));
}

// While a kernel runs, a field has one number in all its lanes.
JQ_INLINE int32_t first_lane(I32 field) { return load_as<int32_t>(&field); }
JQ_INLINE Bytes as_bytes(I32 field) { return Bytes{} + static_cast<uint8_t>(first_lane(field)); }
JQ_INLINE Words as_words(I32 field) { return Words{} + static_cast<int16_t>(first_lane(field)); }
JQ_INLINE UnsignedWords lesser(UnsignedWords a, UnsignedWords b) { return a < b ? a : b; }

struct Guess {
  Bytes codes;
  UnsignedWords fractions;  // One of them is below its band if any code is in doubt.
};

// Where the ratios of the scales are multiples of 2^-7, ties are common, and an estimate would
// often be in doubt. But if no exact step rounds before the last, 16 bits give the result itself.
template <class In, bool kSubtracts>
struct DyadicSum {
  static constexpr int32_t kMiddle = kCodes<In>.min + 128;
  I32 a_factor, b_factor, offset, zero_point;
  I32 bits;  // of the fraction. They are 0 for any other scales.
  // The first is 1 if negative ties round down, and the second if ties with an even floor do.
  I32 sign_bit, parity_bit;
  // This mask takes b to int8 and complements it. If it were a constant, GCC would use an AVX-512
  // instruction that waits for its destination's old value, which halves the speed.
  I32 complement;

  template <Rounding kRounding>
  static JQ_INLINE DyadicSum make(Parameters given, I32 zero_point) {
    const auto is_plain = are_plain<In>(given);
    const F32 one = splat(1.0f), scale = is_plain ? result_scale(given) : one;
    const F32 a = is_plain ? given.real(kAScale) : one, b = is_plain ? given.real(kBScale) : one;
    const F32 top = max(a, b) / scale;
    // The greater factor stays below 128.
    const I32 bits = clamp(127 + 6 - (bit_cast<I32>(top) >> 23), CodeRange{1, 7});
    const F32 unit = power_of_two(bits);
    const auto factor_of = [&](F32 own) JQ_LAMBDA {
      return round_half_even(min(own / scale * unit, splat(127.0f)));
    };
    const I32 a_factor = factor_of(a), b_factor = factor_of(b);
    // The fixed-point modes divide by the greater scale, and the float modes multiply by each.
    const auto is_power_of_two = [](F32 x) JQ_LAMBDA { return (bit_cast<I32>(x) & 0x7fffff) == 0; };
    const auto is_multiple = [&](F32 own, I32 factor) JQ_LAMBDA {
      const F32 real = to_float(factor);  // Its product with the scale must be exact.
      const auto by_factor = is_power_of_two(real), by_scale = is_power_of_two(scale);
      return (real * scale == own * unit) & (by_factor | by_scale);
    };
    const auto a_fits = is_multiple(a, a_factor), b_fits = is_multiple(b, b_factor);
    const auto rounds_once = is_power_of_two(kIsFixedPoint<kRounding> ? top : scale);
    const auto fits = is_plain & a_fits & b_fits & rounds_once;
    const I32 a_middle = kMiddle - clamp(given.integer(kAZeroPoint), kCodes<In>);
    const I32 b_middle = kMiddle - clamp(given.integer(kBZeroPoint), kCodes<In>);
    return {a_factor,
            b_factor,
            a_factor * a_middle + b_factor * (kSubtracts ? 1 - b_middle : b_middle),
            zero_point,
            kRounding == Rounding::kTowardZero ? splat(0) : (fits ? bits : splat(0)),
            splat(kRounding == Rounding::kDouble || kRounding == Rounding::kHalfAway ? 1 : 0),
            splat(kRounding == Rounding::kHalfEven ? 1 : 0),
            splat(~kMiddle)};
  }

  // Takes both inputs to int8. To subtract, b is also complemented.
  JQ_INLINE void make_signed(Bytes& a, Bytes& b) const {
    constexpr auto kFlip = static_cast<uint8_t>(kMiddle);
    a ^= kFlip, b = kSubtracts ? b ^ as_bytes(complement) : b ^ kFlip;
  }

  // A sum that saturates is 255 steps or more from zero, and so is clamped anyway.
  JQ_INLINE Bytes operator()(Bytes a, Bytes b) const {
    make_signed(a, b);
    const int shift = first_lane(bits);
    Words wholes[2];
    JQ_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Words sum = add_words(weigh_bytes(a, as_bytes(a_factor), b, as_bytes(b_factor), half),
                                  as_words(offset));
      const Words rounds_down =
          (sum >> 15 & as_words(sign_bit)) | (~(sum >> shift) & as_words(parity_bit));
      wholes[half] = (add_words(sum, as_words(splat(1 << shift >> 1)) - rounds_down) >> shift) +
                     as_words(zero_point);
    }
    return pack_to_int8(wholes[0], wholes[1]);
  }
};

// Each input's factor has three digits of 7 bits, so that all the arithmetic is in 16. The top
// digits' sum has `bits` bits of fraction, and the middle ones' gives 7 more.
template <class In, bool kSubtracts>
struct SumEstimate {
  static constexpr bool kHasDyadic = true;
  static constexpr int kDigitBits = 7, kBase = 1 << kDigitBits;
  static constexpr int32_t kMiddle = kCodes<In>.min + 128;
  I32 a_factor, b_factor, offset, bits, band;
  DyadicSum<In, kSubtracts> dyadic;

  template <Rounding kRounding>
  static JQ_INLINE SumEstimate make(Parameters given, I32 zero_point) {
    const F32 scale = result_scale(given), one = splat(1.0f);
    // Greater ratios leave few bits, and truncation has its ties elsewhere.
    const F32 ratios = given.real(kAScale) / scale + given.real(kBScale) / scale;
    const auto fits =
        (ratios < (kRounding == Rounding::kTowardZero ? 0.0f : 6.9f)) & are_plain<In>(given);
    float a[kLanes], b[kLanes], below[kLanes];
    int32_t a_middle[kLanes], b_middle[kLanes], zero[kLanes], fields[5][kLanes];
    store_as(a, fits ? given.real(kAScale) : one), store_as(b, fits ? given.real(kBScale) : one);
    store_as(below, fits ? scale : one), store_as(zero, zero_point);
    store_as(a_middle, kMiddle - clamp(given.integer(kAZeroPoint), kCodes<In>));
    store_as(b_middle, kMiddle - clamp(given.integer(kBZeroPoint), kCodes<In>));
    JQ_ROLLED
    for (int i = 0; i < kLanes; ++i) {
      const double a_ratio = double{a[i]} / below[i], b_ratio = double{b[i]} / below[i];
      // To subtract, b is complemented, which gives -1 - b.
      const double constant = zero[i] + 0.5 + a_ratio * a_middle[i] +
                              b_ratio * (kSubtracts ? 1 - b_middle[i] : b_middle[i]);
      const double top = a_ratio > b_ratio ? a_ratio : b_ratio, reach = __builtin_fabs(constant);
      int bits = kDigitBits;
      while (top * (1 << bits) >= kBase - 1 || (reach + 1) * (1 << bits) >= INT16_MAX) --bits;
      // The exact steps round by less than this. Errors are in units of the fraction's last bit.
      const double unit = kBase << bits, both = a_ratio + b_ratio;
      double error = (kIsFixedPoint<kRounding> ? 5 + 8 * both : 35 + 16 * both) * 0x1p-20 * unit;
      for (int k = 0; k < 2; ++k) {
        const double factor = (k ? b_ratio : a_ratio) * unit * kBase;
        fields[k][i] = static_cast<int32_t>(factor + 0.5);
        error += __builtin_fabs(factor - fields[k][i]);  // times a code, over the base
      }
      // The lowest digits' sum is rounded down, for which the offset has one more unit.
      const double offset = __builtin_floor(constant * unit + error) + 1;
      fields[2][i] = static_cast<int32_t>(offset), fields[3][i] = bits;
      fields[4][i] = static_cast<int32_t>(offset - constant * unit + error) + 1;
    }
    return {load(fields[0]),
            load(fields[1]),
            load(fields[2]),
            load(fields[3]),
            fits ? load(fields[4]) : splat(kAlwaysInDoubt),
            DyadicSum<In, kSubtracts>::template make<kRounding>(given, zero_point)};
  }

  JQ_INLINE Guess operator()(Bytes a, Bytes b) const {
    dyadic.make_signed(a, b);
    Words wholes[2];
    UnsignedWords fractions[2];
    JQ_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto sum = [&](int digit) JQ_LAMBDA {
        return weigh_bytes(a, as_bytes(a_factor >> digit * kDigitBits & (kBase - 1)), b,
                           as_bytes(b_factor >> digit * kDigitBits & (kBase - 1)), half);
      };
      const Words middle = sum(1) + (sum(0) >> kDigitBits) + as_words(offset & (kBase - 1));
      const Words top = add_words(sum(2) + (middle >> kDigitBits), as_words(offset >> kDigitBits));
      wholes[half] = top >> first_lane(bits);
      // The gap between its two parts does not matter, since a band is below the base.
      fractions[half] = UnsignedWords(top) * UnsignedWords(as_words((1 << 16) >> bits)) |
                        (UnsignedWords(middle) & UnsignedWords(as_words(splat(kBase - 1))));
    }
    return {pack_to_int8(wholes[0], wholes[1]), lesser(fractions[0], fractions[1])};
  }
  JQ_INLINE UnsignedWords bands() const { return UnsignedWords(as_words(band)); }
};

// The exact product of the centred codes is scaled in float32, to 16 bits of fraction.
template <class In, bool kTiesAway>
struct ProductEstimate {
  static constexpr bool kHasDyadic = false;
  static constexpr int kBits = 16;
  static constexpr float kUnit = 1 << kBits;
  I32 a_zero_point, b_zero_point;  // of the codes as uint8
  F32 ratio, offset, negative_offset;
  I32 band;

  template <Rounding kRounding>
  static JQ_INLINE ProductEstimate make(Parameters given, I32 zero_point) {
    const F32 a = given.real(kAScale), b = given.real(kBScale), scale = result_scale(given);
    // Greater ratios could overflow, and truncation has its ties elsewhere.
    const auto fits = (a * b < (kRounding == Rounding::kTowardZero ? 0.0f : 0.49f) * scale) &
                      are_plain<In>(given);
    // The first of two roundings moves the ties of the second.
    F32 nudge = splat(0.0f);
    if constexpr (kRounding == Rounding::kDouble || kRounding == Rounding::kDoubleUp) {
      const I32 shift = ratio_as_multiplier(a, b, scale).shift;
      nudge = fits ? power_of_two(kBits - 1 - shift) : nudge;
    }
    // A result below 256 is rounded at most seven times, here and in the exact steps, each time by
    // a unit. The offset and the sum are rounded by half a unit each, and its integer by under one.
    constexpr int32_t kMargin = 9;
    const F32 offset = to_float(zero_point) * kUnit + (kUnit / 2 + kMargin);
    return {clamp(given.integer(kAZeroPoint), kCodes<In>) - kCodes<In>.min,
            clamp(given.integer(kBZeroPoint), kCodes<In>) - kCodes<In>.min,
            fits ? a * b / scale * kUnit : splat(0.0f),
            fits ? offset + nudge : splat(0.0f),
            fits ? offset - nudge : splat(0.0f),
            fits ? splat(2 * kMargin) : splat(kAlwaysInDoubt)};
  }

  JQ_INLINE Guess operator()(Bytes a, Bytes b) const {
    a ^= static_cast<uint8_t>(kCodes<In>.min), b ^= static_cast<uint8_t>(kCodes<In>.min);
    I32 wholes[4];
    UnsignedWords least = {};
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      const I32 product = multiply_words(widen_bytes(a, i / 2) - as_words(a_zero_point),
                                         widen_bytes(b, i / 2) - as_words(b_zero_point), i % 2);
      const F32 x = to_float(product),
                addend = kTiesAway ? (product < 0 ? negative_offset : offset) : offset;
      const I32 estimate =
          round_toward_zero(kHasFma ? multiply_add(x, ratio, addend) : x * ratio + addend);
      const auto halves = bit_cast<UnsignedWords>(estimate);
      wholes[i] = estimate >> kBits, least = i == 0 ? halves : lesser(least, halves);
    }
    return {pack_to_int8(pack_to_words(wholes[0], wholes[1]), pack_to_words(wholes[2], wholes[3])),
            least};
  }
  // The upper half of each lane is 0, so the whole parts do not count.
  JQ_INLINE UnsignedWords bands() const { return bit_cast<UnsignedWords>(band); }
};

}  // namespace jq::JQ_ISA
