// What every instruction set's vector.h starts from. JQ_ISA names the one being compiled.
#pragma once

#include <cstdint>

#include "kernels/api.h"

#if defined(__CUDACC__)
#define JQ_INLINE __device__ __forceinline__
#define JQ_LAMBDA
#define JQ_UNROLL _Pragma("unroll")
#define JQ_ROLLED _Pragma("unroll 1")
#elif defined(__SANITIZE_ADDRESS__)
// Inlined and unrolled, the instrumented kernels would take minutes to compile.
#define JQ_INLINE inline
#define JQ_LAMBDA
#define JQ_UNROLL
#define JQ_ROLLED
#else
#define JQ_INLINE inline __attribute__((always_inline))
#define JQ_LAMBDA __attribute__((always_inline))
#define JQ_UNROLL _Pragma("GCC unroll 32")
#define JQ_ROLLED _Pragma("GCC unroll 1")  // unrolled, a short loop would not be vectorized
#endif

namespace jq::JQ_ISA {

struct Float16 {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};

template <class To, class From>
JQ_INLINE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
JQ_INLINE T load_as(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
JQ_INLINE void store_as(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

}  // namespace jq::JQ_ISA
