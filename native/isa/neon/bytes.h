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

}  // namespace jq::JQ_ISA
