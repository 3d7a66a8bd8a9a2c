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

// Sixteen bytes, to which an offset is added. Each byte of the indices is below 16.
struct NibbleTable {
  const int8_t* entries;
  int offset;

  JQ_INLINE NibbleTable(const int8_t* entries, int offset) : entries(entries), offset(offset) {}
  JQ_INLINE U32 look_up(U32 indices) const {
    U32 found = 0;
    for (int shift = 0; shift < 32; shift += 8)
      found |= U32{static_cast<uint8_t>(entries[indices >> shift & 15] + offset)} << shift;
    return found;
  }
};

}  // namespace jq::JQ_ISA
