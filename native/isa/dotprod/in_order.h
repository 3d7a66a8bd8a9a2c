// Loads and dot products that stay in the order in which they are written.
//
// A small core such as the Cortex-A55 runs them in that order, and waits if a load comes just
// before its use or is merged into a pair. Compilers do both with the intrinsics. Large cores do
// not mind, but they too gain where a compiler would hoist so many loads that the sums spill.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

template <int kOffset>
JQ_INLINE int8x16_t load_in_order(const void* from) {
  int8x16_t bytes;
  __asm__ volatile("ldr %q0, [%1, %2]" : "=w"(bytes) : "r"(from), "i"(kOffset) : "memory");
  return bytes;
}

// The other three quads are zero.
JQ_INLINE int8x16_t load_quad_in_order(const void* from, int64_t offset) {
  int8x16_t bytes;
  __asm__ volatile("ldr %s0, [%1, %2]" : "=w"(bytes) : "r"(from), "r"(offset) : "memory");
  return bytes;
}

// Adds to each lane the dot product of its four weights with one quad of the codes.
template <int kIndex>
JQ_INLINE void add_quad_in_order(I32& sums, int8x16_t weights, int8x16_t codes) {
  __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[%3]"
                   : "+w"(sums)
                   : "w"(weights), "w"(codes), "i"(kIndex));
}

// Has a vector computed here, and not between the products.
JQ_INLINE void keep_in_order(int8x16_t& bytes) { __asm__ volatile("" : "+w"(bytes)); }

// Takes a step off a loop's count, here and not just before the branch that waits for it.
JQ_INLINE void count_down(int64_t& count) {
  --count;
  __asm__ volatile("" : "+r"(count));
}

template <int kValue>
struct Index {
  constexpr operator int() const { return kValue; }
};

// Calls visit(index) for 0 to kCount - 1, with indices that are constants.
template <int kCount, class Visit>
JQ_INLINE void for_each_index(Visit visit) {
  if constexpr (kCount > 0) for_each_index<kCount - 1>(visit), visit(Index<kCount - 1>{});
}

}  // namespace jq::JQ_ISA
