// Two Shorts (see portable/product.h) for the sets that gain nothing by multiplying them together.
#pragma once

namespace jq::JQ_ISA {

// This says whether loading and multiplying a pair is cheaper than doing so for each of the two.
constexpr bool kPrefersPairs = false;

struct ShortPair {
  Shorts first, second;
};

JQ_INLINE Shorts first_of(ShortPair pair) { return pair.first; }
JQ_INLINE Shorts second_of(ShortPair pair) { return pair.second; }

template <class T>
JQ_INLINE ShortPair load_pair(const T* first, const T* second) {
  return {load_shorts(first), load_shorts(second)};
}

JQ_INLINE void add_products(ShortSums& sums, ShortPair codes, ShortPair weights) {
  add_products(sums, codes.first, weights.first);
  add_products(sums, codes.second, weights.second);
}

// Two lines of 4 * kLanes weights, times a code for each, are added to four vectors of sums. Lane i
// of vector j may have column 4 * i + j, which kDealsColumns says. Here they are in order.
constexpr bool kDealsColumns = false;
template <class Weight>
JQ_INLINE void add_lines(I32* sums, const Weight* first, const Weight* second,
                         const int16_t* codes) {
  const ShortPair factors = {Shorts{} + codes[0], Shorts{} + codes[1]};
  JQ_UNROLL
  for (int at = 0; at < 4 * kLanes; at += kShortLanes) {
    auto some = load_as<ShortSums>(sums + at / kLanes);
    add_products(some, load_pair(first + at, second + at), factors);
    store_as(sums + at / kLanes, some);
  }
}

}  // namespace jq::JQ_ISA
