// A register of bytes, in plain C++. This file is its specification.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

// Four vectors plus an addend from 0 to 255, in their order, saturated to uint8.
JQ_INLINE Bytes pack_bytes(const I32* vectors, int16_t addend) {
  Bytes bytes = {};
  for (int i = 0; i < 4; ++i) bytes[i] = min(max(vectors[i], -addend), UINT8_MAX - addend) + addend;
  return bytes;
}

}  // namespace jq::JQ_ISA
