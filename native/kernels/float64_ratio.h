// The mode `float64`: an int32 times a ratio of scales, both as doubles, rounded away from zero.
#pragma once

#include "kernels/affine.h"

namespace jq::JQ_ISA {

// The ratio is the exact sum of three floats, so that it fits the tables of 32-bit fields.
struct Float64Ratio {
  F32 parts[3];
  I32 limit;  // Any greater magnitude saturates, and this one's result still fits in an int32.

  static JQ_INLINE Float64Ratio make(F32 a, F32 b, F32 denominator) {
    float first[kLanes], second[kLanes], below[kLanes], made[3][kLanes];
    int32_t limits[kLanes];
    store_as(first, a), store_as(second, b), store_as(below, denominator);
    JQ_ROLLED
    for (int i = 0; i < kLanes; ++i) {
      const double ratio = double{first[i]} * double{second[i]} / double{below[i]};
      double left = ratio > 0x1p20 ? 0x1p20 : ratio > 0x1p-40 ? ratio : 0x1p-40;
      limits[i] = left > 0x1p-10 ? static_cast<int32_t>(0x1p20 / left) : INT32_MAX;
      for (int part = 0; part < 3; ++part) left -= made[part][i] = static_cast<float>(left);
    }
    return {{load(made[0]), load(made[1]), load(made[2])}, load(limits)};
  }

  JQ_INLINE I32 operator()(I32 a) const {
    constexpr double kBelowHalf = 0x1.fffffffffffffp-2;  // One half would carry this very value.
    const I32 clamped = clamp(a, -limit, limit);
    const I32 rounded = truncated_product(max(clamped, -clamped), parts, kBelowHalf);
    return a < 0 ? -rounded : rounded;
  }

 private:
  template <class Integers, class Floats>
  static JQ_INLINE Integers truncated_product(Integers a, const Floats* factor, double addend) {
    if constexpr (sizeof(Integers) == sizeof(int32_t)) {
      return static_cast<int32_t>(a * (double{factor[0]} + factor[1] + factor[2]) + addend);
    } else {
#if !defined(__CUDACC__)
      typedef double Doubles __attribute__((vector_size(2 * sizeof(Integers))));
      const Doubles whole = __builtin_convertvector(factor[0], Doubles) +
                            __builtin_convertvector(factor[1], Doubles) +
                            __builtin_convertvector(factor[2], Doubles);
      return __builtin_convertvector(__builtin_convertvector(a, Doubles) * whole + addend,
                                     Integers);
#endif
    }
  }
};

}  // namespace jq::JQ_ISA
