// Loads and stores of whole steps, for the types that need nothing from the instruction set.
#pragma once

#include "kernels/api.h"
#include "vector.h"

namespace jq::JQ_ISA {

constexpr int kStep = kLanes * kUnroll;
static_assert(kMaxStep % kStep == 0);

// The vector type in which elements stored as T are computed on.
template <class T>
struct Widened {
  using Vector = I32;
};
template <>
struct Widened<float> {
  using Vector = F32;
};
template <>
struct Widened<Float16> : Widened<float> {};
template <>
struct Widened<Bfloat16> : Widened<float> {};

JQ_INLINE I32 load(const int32_t* from) { return load_as<I32>(from); }
JQ_INLINE F32 load(const float* from) { return load_as<F32>(from); }
JQ_INLINE F32 load(const Bfloat16* from) {
  return bit_cast<F32>(bit_cast<U32>(load(reinterpret_cast<const uint16_t*>(from))) << 16);
}

template <class T, class Vector>
JQ_INLINE void load_step(const T* from, Vector* step) {
  JQ_UNROLL
  for (int i = 0; i < kUnroll; ++i) step[i] = load(from + i * kLanes);
}

constexpr int kToL1 = 3, kToL2 = 2;

// The address is computed as an integer, since it may lie past the end of its array.
template <int kCache = kToL1>
JQ_INLINE void prefetch(const void* from, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + offset), 0,
                     kCache);
}

// The processor's own prefetcher stops at each page, and lags behind a loop that computes much.
template <class T>
JQ_INLINE void prefetch_step(const T* from) {
  if constexpr (kPrefetchDistance > 0) {
    JQ_UNROLL
    for (unsigned line = 0; line < kStep * sizeof(T); line += 64)
      prefetch(from, kPrefetchDistance + line);
  }
}

JQ_INLINE void store(int32_t* to, const I32* step) {
  JQ_UNROLL
  for (int i = 0; i < kUnroll; ++i) store_as(to + i * kLanes, step[i]);
}

JQ_INLINE void store(float* to, const F32* step) {
  JQ_UNROLL
  for (int i = 0; i < kUnroll; ++i) store_as(to + i * kLanes, step[i]);
}

JQ_INLINE void store(Bfloat16* to, const F32* step) {
  I32 halves[kUnroll];
  JQ_UNROLL
  for (int i = 0; i < kUnroll; ++i) {
    const U32 bits = bit_cast<U32>(step[i]);
    const I32 rounded = bit_cast<I32>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    halves[i] = step[i] == step[i] ? rounded : splat(0x7fc0);
  }
  store(reinterpret_cast<uint16_t*>(to), halves);
}

}  // namespace jq::JQ_ISA
