// A register of 16-bit integers (see portable/words.h) for NEON.
#pragma once

#include "bytes.h"

namespace jq::JQ_ISA {

using Words = int16x8_t;
using UnsignedWords = uint16x8_t;

JQ_INLINE Words weigh_bytes(Bytes a, Bytes a_weight, Bytes b, Bytes b_weight, int half) {
  const int8x16_t x = vreinterpretq_s8_u8(a), x_weight = vreinterpretq_s8_u8(a_weight);
  const int8x16_t y = vreinterpretq_s8_u8(b), y_weight = vreinterpretq_s8_u8(b_weight);
  if (half) return vmlal_high_s8(vmull_high_s8(x, x_weight), y, y_weight);
  return vmlal_s8(vmull_s8(vget_low_s8(x), vget_low_s8(x_weight)), vget_low_s8(y),
                  vget_low_s8(y_weight));
}

JQ_INLINE Words widen_bytes(Bytes bytes, int half) {
  return vreinterpretq_s16_u16(half ? vmovl_high_u8(bytes) : vmovl_u8(vget_low_u8(bytes)));
}

JQ_INLINE I32 join_words(Words low, Words high, int half) {
  return vreinterpretq_s32_s16(half ? vzip2q_s16(low, high) : vzip1q_s16(low, high));
}

JQ_INLINE I32 multiply_words(Words a, Words b, int half) {
  return half ? vmull_high_s16(a, b) : vmull_s16(vget_low_s16(a), vget_low_s16(b));
}

JQ_INLINE Words pack_to_words(I32 a, I32 b) { return vqmovn_high_s32(vqmovn_s32(a), b); }
JQ_INLINE Bytes pack_to_int8(Words a, Words b) {
  return vreinterpretq_u8_s8(vqmovn_high_s16(vqmovn_s16(a), b));
}
JQ_INLINE Words add_words(Words a, Words b) { return vqaddq_s16(a, b); }
JQ_INLINE bool any_below(UnsignedWords a, UnsignedWords b) {
  return vmaxvq_u16(vcltq_u16(a, b)) != 0;
}

}  // namespace jq::JQ_ISA
