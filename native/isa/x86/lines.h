// `add_lines` (see isa/short_pairs.h) for either vector width.
#pragma once

#include "shorts.h"

namespace jq::JQ_ISA {

constexpr bool kDealsColumns = true;
template <class Weight>
JQ_INLINE void add_lines(I32* sums, const Weight* first, const Weight* second,
                         const int16_t* codes) {
  using Words = int16_t __attribute__((vector_size(sizeof(I32))));
  const U32 a = load_as<U32>(first), b = load_as<U32>(second);
  const U32 halves[] = {(a & 0xffff) | b << 16, a >> 16 | (b & 0xffff0000)};
  const I32 factors = splat(load_as<int32_t>(codes));
  JQ_UNROLL
  for (int i = 0; i < 2; ++i) {
    I32 even = I32(halves[i] & 0x00ff00ff), odd = I32(halves[i] >> 8 & 0x00ff00ff);
    if constexpr (Weight(-1) < 0) {
      __asm__("vpmaddubsw %2, %1, %0" : "=v"(even) : "v"(splat(0x00010001)), "v"(halves[i]));
      odd = I32(Words(halves[i]) >> 8);
    }
    add_products(sums[2 * i], even, factors);
    add_products(sums[2 * i + 1], odd, factors);
  }
}

}  // namespace jq::JQ_ISA
