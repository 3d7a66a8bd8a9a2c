// Two Shorts (see portable/product.h) for the sets that gain nothing by multiplying them together.
#pragma once

namespace jq::JQ_ISA {

struct ShortPair {
  Shorts first, second;
};

JQ_INLINE Shorts first_of(ShortPair pair) { return pair.first; }

template <class T>
JQ_INLINE ShortPair load_pair(const T* first, const T* second) {
  return {load_shorts(first), load_shorts(second)};
}

JQ_INLINE void add_products(ShortSums& sums, ShortPair codes, ShortPair weights) {
  add_products(sums, codes.first, weights.first);
  add_products(sums, codes.second, weights.second);
}

}  // namespace jq::JQ_ISA
