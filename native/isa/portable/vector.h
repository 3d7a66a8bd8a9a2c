// The vector vocabulary with one lane, in plain C++. This file is its specification: every other
// instruction set gives the same names the same meaning, and C++ operators act on each lane.
#pragma once

#include "isa/base.h"

namespace jq::JQ_ISA {

using F32 = float;
using I32 = int32_t;
using U32 = uint32_t;
constexpr int kLanes = 1;
// Vectors per loop step. Stores take a whole step, so that narrowing fills a register.
constexpr int kUnroll = 1;
#if defined(__CUDACC__)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif
constexpr int kPrefetchDistance = 0;  // in bytes; 0 leaves it to the processor

JQ_INLINE F32 splat(float x) { return x; }
JQ_INLINE I32 splat(int32_t x) { return x; }
JQ_INLINE F32 to_float(I32 a) { return static_cast<float>(a); }
JQ_INLINE I32 min(I32 a, I32 b) { return a < b ? a : b; }
JQ_INLINE I32 max(I32 a, I32 b) { return a > b ? a : b; }
JQ_INLINE bool any_negative(I32 a) { return a < 0; }
// For floats, neither argument may be NaN.
JQ_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
JQ_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
// Clamps to bounds that enclose zero. NaN becomes something whose roundings have 0 in their low
// 16 bits.
JQ_INLINE F32 clamp_or_zero(F32 x, F32 low, F32 high) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.ftz.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
  asm("min.NaN.ftz.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
  return x;
#else
  return x == x ? min(max(x, low), high) : 0.0f;
#endif
}
// a * b + c and c - a * b, rounded once. Called only where kHasFma.
JQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return __builtin_fmaf(a, b, c); }
JQ_INLINE F32 multiply_subtract(F32 a, F32 b, F32 c) { return __builtin_fmaf(-a, b, c); }

// `combine` of all lanes, in the first lane.
template <class Combiner>
JQ_INLINE F32 fold_lanes(F32 x, Combiner) {
  return x;
}

// The roundings need |x| < 2^22, but this one only that the result fits.
JQ_INLINE I32 round_toward_zero(F32 x) {
#if defined(__CUDACC__)
  return __float2int_rz(x);  // defined for NaN
#else
  return static_cast<int32_t>(x);
#endif
}
JQ_INLINE I32 round_half_even(F32 x) {
#if defined(__CUDACC__)
  return __float2int_rn(x);
#else
  constexpr float kUnitSpacing = 0x1.8p23f;  // floats around it are the integers
  return bit_cast<int32_t>(x + kUnitSpacing) - bit_cast<int32_t>(kUnitSpacing);
#endif
}

// floor(a * b / 2^31), or with kRound floor(a * b / 2^31 + 1/2). Needs b >= 0.
template <bool kRound>
JQ_INLINE I32 doubling_high_multiply(I32 a, I32 b) {
  return static_cast<int32_t>((int64_t{a} * b + (kRound ? 1 << 30 : 0)) >> 31);
}

// a >> count with a count per lane, and floor(a * b / 2^32). NEON needs none of these.
JQ_INLINE I32 shift_right(I32 a, I32 count) { return a >> count; }
JQ_INLINE I32 high_multiply(I32 a, I32 b) { return static_cast<int32_t>(int64_t{a} * b >> 32); }
JQ_INLINE U32 unsigned_high_multiply(U32 a, U32 b) { return uint64_t{a} * b >> 32; }

JQ_INLINE I32 load(const int8_t* from) { return *from; }
JQ_INLINE I32 load(const uint8_t* from) { return *from; }
JQ_INLINE I32 load(const int16_t* from) { return *from; }
JQ_INLINE I32 load(const uint16_t* from) { return *from; }
JQ_INLINE F32 load(const Float16* from) {
  const int32_t magnitude = from->bits & 0x7fff;
  const int32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const int32_t bits = magnitude < 0x400 ? bit_cast<int32_t>(to_float(magnitude) * 0x1p-24f)
                                         : (magnitude << 13) + (rebias << 23);
  return bit_cast<float>(bits | (from->bits & 0x8000u) << 16);
}

// The integer stores keep the low bits.
JQ_INLINE void store(uint8_t* to, const I32* step) { *to = static_cast<uint8_t>(*step); }
JQ_INLINE void store(uint16_t* to, const I32* step) { *to = static_cast<uint16_t>(*step); }
JQ_INLINE void store(Float16* to, const F32* step) {
  const uint32_t bits = bit_cast<uint32_t>(*step), magnitude = bits & 0x7fffffff;
  const float x = bit_cast<float>(magnitude);
  const uint32_t half = x != x          ? 0x7e00
                        : x >= 65520.0f ? 0x7c00
                        : x < 0x1p-14f
                            ? round_half_even(x * 0x1p24f)
                            : (magnitude - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  to->bits = static_cast<uint16_t>(half | (bits >> 16 & 0x8000));
}

// 256 bytes, indexed by kStep bytes at a time.
struct ByteTable {
  static constexpr int kStep = 1;
  const uint8_t* entries;

  JQ_INLINE explicit ByteTable(const uint8_t* entries) : entries(entries) {}
  JQ_INLINE void look_up(const uint8_t* indices, uint8_t* to) const { *to = entries[*indices]; }
};

}  // namespace jq::JQ_ISA

#include "isa/emulated.h"
