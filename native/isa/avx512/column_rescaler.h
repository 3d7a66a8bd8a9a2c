// Rescales a column's sums (see portable/column_rescaler.h) with AVX-512, whose floats can round
// down. That gives the fixed-point result in four instructions, none of them a shuffle.
//
// With M = m * 2^(-31 - n), that result is floor(x * M + d + 1/2), where d is 0 for one rounding
// and 2^(-1 - n) for two. `double` gives d the sign of x. M is the sum of two floats. For |x| up to
// 2^24, x times the greater is a multiple of 2^(-24 - n), and the other terms are at most 2^-n. So
// rounding them down to a float drops only what is finer than that multiple, and changes no floor.
// All is doubled, which leaves the half to the 16-bit lanes.
#pragma once

#include "isa/integer_rescaler.h"

namespace jq::JQ_ISA {

JQ_INLINE void make_column_fields(const ByteStage& stage, int64_t bias, int32_t multiplier,
                                  int32_t shift, uint32_t* fields) {
  if (!stage.has_small_sums) return make_integer_fields(stage, bias, multiplier, shift, fields);
  const float unit = bit_cast<float>((127 - 30 - shift) << 23), greater = multiplier;
  const bool rounds_twice = stage.rounding != Rounding::kSingle && shift > 0 && multiplier != 0;
  fields[0] = bias;
  fields[1] = bit_cast<uint32_t>(greater * unit);
  fields[2] = bit_cast<uint32_t>((multiplier - static_cast<int64_t>(greater)) * unit);
  fields[3] = bit_cast<uint32_t>(rounds_twice ? 0x1p30f * unit : 0);
}

template <bool kTiesAway>
struct FloatRescaler {
  F32 greater, lesser;
  I32 nudge;

  template <class Fields>
  JQ_INLINE explicit FloatRescaler(Fields fields)
      : greater(F32(fields[1])), lesser(F32(fields[2])), nudge(fields[3]) {}

  JQ_INLINE I32 operator()(I32 sum) const {
    constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
    const F32 x = to_float(sum), addend = F32(kTiesAway ? (sum & INT32_MIN) | nudge : nudge);
    const F32 rest = _mm512_fmadd_round_ps(x, lesser, addend, kDown);
    return I32(_mm512_cvt_roundps_epi32(_mm512_fmadd_round_ps(x, greater, rest, kDown), kDown));
  }
  static JQ_INLINE Bytes pack(const I32* four, int16_t zero_point) {
    return pack_bytes<true>(four, 2 * zero_point + 1);
  }
};

template <class Finish>
JQ_INLINE void with_rescaler(const ByteStage& stage, Finish finish) {
  if (!stage.has_small_sums) return finish(Tag<IntegerRescaler<true>>{});
  if (stage.rounding == Rounding::kDouble) return finish(Tag<FloatRescaler<true>>{});
  finish(Tag<FloatRescaler<false>>{});
}

}  // namespace jq::JQ_ISA
