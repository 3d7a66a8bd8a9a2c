// The parameters of an operation on two quantized inputs.
#pragma once

#include "kernels/rescale.h"

namespace jq::JQ_ISA {

// The result is multiplied by `kFactor`, and clamped to the reals `kLow`, `kHigh`.
enum { kAScale, kAZeroPoint, kBScale, kBZeroPoint, kScale, kZeroPoint, kFactor, kLow, kHigh };

template <Rounding kRounding>
JQ_INLINE Bounds result_bounds(Parameters given, CodeRange range) {
  return activation_bounds<kRounding>(given.real(kLow), given.real(kHigh), given.real(kScale),
                                      given.real(kZeroPoint), range);
}

JQ_INLINE F32 result_scale(Parameters given) {
  return clamp(given.real(kScale) / given.real(kFactor), splat(0x1p-125f), splat(0x1p126f));
}

template <class Code>
constexpr CodeRange kCodes = sizeof(Code) == 2 ? CodeRange{INT16_MIN, INT16_MAX}
                             : Code(-1) < 0    ? CodeRange{INT8_MIN, INT8_MAX}
                                               : CodeRange{0, UINT8_MAX};

}  // namespace jq::JQ_ISA
