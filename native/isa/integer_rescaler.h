// Rescales a column's sums (see portable/column_rescaler.h) without NEON's vqrdmulh.
//
// The first rounding needs floor((x * 2m + 2^31) / 2^32). There is always a k for which k * 2m is
// 2^31 more than a multiple of 2^32. So the sums start from k, and the high half of one unsigned
// product is the rounded one plus a constant, which the second rounding's addend takes off again.
#pragma once

#include "kernels/fused/base.h"

namespace jq::JQ_ISA {

JQ_INLINE void make_integer_fields(const ByteStage& stage, int64_t bias, int32_t multiplier,
                                   int32_t shift, uint32_t* fields) {
  const uint32_t doubled = 2u * multiplier, half = int64_t{1} << shift >> 1;
  const bool rounds_twice = stage.rounding != Rounding::kSingle && multiplier != 0;
  const uint32_t any_k = rounds_twice ? 1u << 31 >> __builtin_ctz(doubled) : 0;
  // Adding 2^31 to k changes nothing, so the sums can start from between 2^30 and 3 * 2^30.
  const uint32_t start = ((bias + any_k - (1 << 30)) & INT32_MAX) + (1 << 30);
  fields[0] = start, fields[1] = doubled, fields[3] = shift;
  fields[2] = half - (static_cast<uint64_t>(start - bias) * doubled >> 32);
  fields[4] = shift > 0 && stage.rounding == Rounding::kDouble ? half : INT32_MIN;
}

template <bool kTiesAway>
struct IntegerRescaler {
  I32 multiplier, addend, shift, zero;  // A product of zero has become `zero` before the shift.

  template <class Fields>
  JQ_INLINE explicit IntegerRescaler(Fields fields)
      : multiplier(fields[1]), addend(fields[2]), shift(fields[3]), zero(fields[4]) {}

  JQ_INLINE I32 operator()(I32 sum) const {
    const I32 x = bit_cast<I32>(unsigned_high_multiply(sum, multiplier) + bit_cast<U32>(addend));
    return shift_right(kTiesAway ? (x < zero ? x - 1 : x) : x, shift);
  }
  static JQ_INLINE Bytes pack(const I32* four, int16_t zero_point) {
    return pack_bytes(four, zero_point);
  }
};

}  // namespace jq::JQ_ISA
