// The vector vocabulary (see portable/vector.h) for AArch64 NEON.
#pragma once

#include <arm_neon.h>

#include "isa/base.h"

namespace jq::JQ_ISA {

using F32 = float32x4_t;
using I32 = int32x4_t;
using U32 = uint32x4_t;
constexpr int kLanes = 4;
constexpr int kUnroll = 4;
constexpr bool kHasFma = true;
constexpr int kPrefetchDistance = 0;

JQ_INLINE F32 splat(float x) { return vdupq_n_f32(x); }
JQ_INLINE I32 splat(int32_t x) { return vdupq_n_s32(x); }
JQ_INLINE F32 to_float(I32 a) { return vcvtq_f32_s32(a); }
JQ_INLINE I32 min(I32 a, I32 b) { return vminq_s32(a, b); }
JQ_INLINE I32 max(I32 a, I32 b) { return vmaxq_s32(a, b); }
JQ_INLINE bool any_negative(I32 a) { return vminvq_s32(a) < 0; }
JQ_INLINE F32 min(F32 a, F32 b) { return vminq_f32(a, b); }
JQ_INLINE F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
// NaN passes through, and the conversions to integer take it to 0.
JQ_INLINE F32 clamp_or_zero(F32 x, F32 low, F32 high) { return min(max(x, low), high); }
JQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
JQ_INLINE F32 multiply_subtract(F32 a, F32 b, F32 c) { return vfmsq_f32(c, a, b); }

template <class Combiner>
JQ_INLINE F32 fold_lanes(F32 x, Combiner combine) {
  x = combine(x, vextq_f32(x, x, 2));
  return combine(x, vrev64q_f32(x));
}

JQ_INLINE I32 round_toward_zero(F32 x) { return vcvtq_s32_f32(x); }
JQ_INLINE I32 round_half_even(F32 x) { return vcvtnq_s32_f32(x); }
JQ_INLINE I32 round_half_away(F32 x) { return vcvtaq_s32_f32(x); }

JQ_INLINE I32 saturating_add(I32 a, I32 b) { return vqaddq_s32(a, b); }
JQ_INLINE I32 saturating_shift_left(I32 a, I32 count) { return vqshlq_s32(a, count); }
JQ_INLINE I32 halve_rounding_up(I32 a) { return vrshrq_n_s32(a, 1); }

template <bool kRound>
JQ_INLINE I32 doubling_high_multiply(I32 a, I32 b) {
  return kRound ? vqrdmulhq_s32(a, b) : vqdmulhq_s32(a, b);
}

template <Rounding kRounding>
struct SmallRescaler {
  I32 multiplier, left_shift, zero_point;

  static JQ_INLINE SmallRescaler make(I32 multiplier, I32 shift, I32 zero_point) {
    return {multiplier, -shift, zero_point};
  }
  JQ_INLINE I32 operator()(I32 a) const {
    I32 product = doubling_high_multiply<kRounding != Rounding::kSingle>(a, multiplier);
    // vrshl rounds ties up; one less sends the negative ones away from zero.
    if constexpr (kRounding == Rounding::kDouble) product = vsraq_n_s32(product, product, 31);
    return vrshlq_s32(product, left_shift) + zero_point;
  }
};

// A step of bytes is one register, so these load a whole step.
JQ_INLINE void load_step(const int8_t* from, I32* step) {
  const int8x16_t bytes = vld1q_s8(from);
  const int16x8_t low = vmovl_s8(vget_low_s8(bytes)), high = vmovl_high_s8(bytes);
  step[0] = vmovl_s16(vget_low_s16(low));
  step[1] = vmovl_high_s16(low);
  step[2] = vmovl_s16(vget_low_s16(high));
  step[3] = vmovl_high_s16(high);
}
JQ_INLINE void load_step(const uint8_t* from, I32* step) {
  const uint8x16_t bytes = vld1q_u8(from);
  const int16x8_t low = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes)));
  const int16x8_t high = vreinterpretq_s16_u16(vmovl_high_u8(bytes));
  step[0] = vmovl_s16(vget_low_s16(low));
  step[1] = vmovl_high_s16(low);
  step[2] = vmovl_s16(vget_low_s16(high));
  step[3] = vmovl_high_s16(high);
}
JQ_INLINE I32 load(const int8_t* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_as<uint32_t>(from)))));
}
JQ_INLINE I32 load(const int16_t* from) { return vmovl_s16(vld1_s16(from)); }
JQ_INLINE I32 load(const uint16_t* from) {
  return vreinterpretq_s32_u32(vmovl_u16(vld1_u16(from)));
}
JQ_INLINE F32 load(const Float16* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }

JQ_INLINE uint16x8_t narrow(I32 low, I32 high) {
  return vuzp1q_u16(vreinterpretq_u16_s32(low), vreinterpretq_u16_s32(high));
}
JQ_INLINE void store(uint8_t* to, const I32* step) {
  vst1q_u8(to, vuzp1q_u8(vreinterpretq_u8_u16(narrow(step[0], step[1])),
                         vreinterpretq_u8_u16(narrow(step[2], step[3]))));
}
JQ_INLINE void store(uint16_t* to, const I32* step) {
  vst1q_u16(to, narrow(step[0], step[1]));
  vst1q_u16(to + 8, narrow(step[2], step[3]));
}
JQ_INLINE void store(Float16* to, const F32* step) {
  store_as(to, vcvt_high_f16_f32(vcvt_f16_f32(step[0]), step[1]));
  store_as(to + 8, vcvt_high_f16_f32(vcvt_f16_f32(step[2]), step[3]));
}

// A table instruction reads 64 entries, and gives 0 for an index beyond them.
struct ByteTable {
  static constexpr int kStep = 16;
  uint8x16x4_t first, second, third, fourth;

  JQ_INLINE explicit ByteTable(const uint8_t* entries)
      : first(vld1q_u8_x4(entries)),
        second(vld1q_u8_x4(entries + 64)),
        third(vld1q_u8_x4(entries + 128)),
        fourth(vld1q_u8_x4(entries + 192)) {}

  JQ_INLINE void look_up(const uint8_t* indices, uint8_t* to) const {
    const uint8x16_t index = vld1q_u8(indices);
    vst1q_u8(to, vqtbl4q_u8(first, index) | vqtbl4q_u8(second, index ^ 64) |
                     vqtbl4q_u8(third, index ^ 128) | vqtbl4q_u8(fourth, index ^ 192));
  }
};

}  // namespace jq::JQ_ISA
