// A register of 16-bit integers, in plain C++. This file is its specification.
//
// A register of bytes widens to two of words, and one of words to two vectors. Which lanes each
// `half` gets is up to the instruction set, as long as its packs put them back.
#pragma once

#include "bytes.h"

namespace jq::JQ_ISA {

using Words = int16_t __attribute__((vector_size(sizeof(Bytes))));
using UnsignedWords = uint16_t __attribute__((vector_size(sizeof(Bytes))));

// Takes a and b as int8. Each weight is one number from 0 to 127, in all lanes.
JQ_INLINE Words weigh_bytes(Bytes a, Bytes a_weight, Bytes b, Bytes b_weight, int half) {
  const auto lane = [&](int i) JQ_LAMBDA -> int16_t {
    return static_cast<int8_t>(a[i]) * a_weight[i] + static_cast<int8_t>(b[i]) * b_weight[i];
  };
  return Words{lane(2 * half), lane(2 * half + 1)};
}

// Takes them as uint8.
JQ_INLINE Words widen_bytes(Bytes bytes, int half) {
  return Words{bytes[2 * half], bytes[2 * half + 1]};
}

// Joins the words of `low` and `high` into lanes of 32 bits.
JQ_INLINE I32 join_words(Words low, Words high, int half) {
  return high[half] * 65536 + static_cast<uint16_t>(low[half]);
}

JQ_INLINE I32 multiply_words(Words a, Words b, int half) { return a[half] * b[half]; }

// This and the next two saturate.
JQ_INLINE Words pack_to_words(I32 first, I32 second) {
  const auto lane = [](I32 x) JQ_LAMBDA -> int16_t { return min(max(x, INT16_MIN), INT16_MAX); };
  return Words{lane(first), lane(second)};
}

JQ_INLINE Bytes pack_to_int8(Words first, Words second) {
  const auto lane = [](I32 x) JQ_LAMBDA -> uint8_t { return min(max(x, INT8_MIN), INT8_MAX); };
  return Bytes{lane(first[0]), lane(first[1]), lane(second[0]), lane(second[1])};
}

JQ_INLINE Words add_words(Words a, Words b) { return pack_to_words(a[0] + b[0], a[1] + b[1]); }

JQ_INLINE bool any_below(UnsignedWords a, UnsignedWords b) { return a[0] < b[0] || a[1] < b[1]; }

}  // namespace jq::JQ_ISA
