// i8mm gives its sums as squares of two rows by two columns.
#pragma once

#include "isa/dotprod/in_order.h"

namespace jq::JQ_ISA {

// Swaps the second half of one vector with the first half of the other: it turns two rows of four
// sums into two squares of them, and back.
JQ_INLINE void swap_halves(I32& first, I32& second) {
  const int64x2_t a = vreinterpretq_s64_s32(first), b = vreinterpretq_s64_s32(second);
  first = vreinterpretq_s32_s64(vzip1q_s64(a, b)), second = vreinterpretq_s32_s64(vzip2q_s64(a, b));
}

// Adds the products of two rows and two columns, which each have eight depths.
JQ_INLINE void add_square_in_order(I32& sums, int8x16_t rows, int8x16_t columns) {
  __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
}

}  // namespace jq::JQ_ISA
