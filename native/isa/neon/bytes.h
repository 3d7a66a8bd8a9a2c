// A register of bytes (see portable/bytes.h) for NEON.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

using Bytes = uint8x16_t;

JQ_INLINE Bytes pack_bytes(const I32* vectors, int16_t addend) {
  const auto words = [&](int i) JQ_LAMBDA {
    return vqaddq_s16(vqmovn_high_s32(vqmovn_s32(vectors[i]), vectors[i + 1]), vdupq_n_s16(addend));
  };
  return vqmovun_high_s16(vqmovun_s16(words(0)), words(2));
}

struct NibbleTable {
  Bytes entries;

  JQ_INLINE NibbleTable(const int8_t* given, int offset)
      : entries(vaddq_u8(load_as<Bytes>(given), vdupq_n_u8(offset))) {}
  JQ_INLINE U32 look_up(U32 indices) const {
    return vreinterpretq_u32_u8(vqtbl1q_u8(entries, vreinterpretq_u8_u32(indices)));
  }
};

}  // namespace jq::JQ_ISA
