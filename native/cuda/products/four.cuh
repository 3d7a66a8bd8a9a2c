// Four neighbouring results, which is what one thread finishes at a time.
#pragma once

#include "cuda/walk.cuh"

namespace jq::cuda {

template <class T>
using Four = Vector<T, 4>;

JQ_INLINE uint32_t low_bytes(const int32_t (&four)[4]) {
  return __byte_perm(__byte_perm(four[0], four[1], 0x40), __byte_perm(four[2], four[3], 0x40),
                     0x5410);
}

// Stores the first `count`, at element `at` of a result whose rows have `columns` elements.
template <class Out, class T>
JQ_INLINE void store_four(void* output, int64_t at, int columns, int count,
                          const Four<T>& results) {
  Four<Out> narrowed;
  JQ_UNROLL
  for (int i = 0; i < 4; ++i) narrowed.element[i] = narrow<Out>(results.element[i]);
  Out* const to = static_cast<Out*>(output) + at;
  if (columns % 4 == 0) {
    *reinterpret_cast<Four<Out>*>(to) = narrowed;
    return;
  }
  JQ_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (i < count) to[i] = narrowed.element[i];
  }
}

template <class... Arguments>
JQ_INLINE void store_floats(Type type, const Arguments&... arguments) {
  if (type == Type::kFloat32) return store_four<float>(arguments...);
  if (type == Type::kBfloat16) return store_four<Bfloat16>(arguments...);
  store_four<Float16>(arguments...);
}

}  // namespace jq::cuda
