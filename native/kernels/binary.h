// What the kernels of two quantized inputs share.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {

// The parameters. The result is multiplied by `kFactor`, and clamped to the reals `kLow`, `kHigh`.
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

// The few combinations of types that have kernels.
template <class Choose>
const ElementwiseKernel* with_binary_types(Type input, Type output, Choose choose) {
  const bool to_bytes = output == Type::kInt8 || output == Type::kUint8;
  return input == Type::kInt8 && to_bytes                  ? choose(int8_t{}, uint8_t{})
         : input == Type::kUint8 && to_bytes               ? choose(uint8_t{}, uint8_t{})
         : input == Type::kInt16 && output == Type::kInt16 ? choose(int16_t{}, uint16_t{})
                                                           : nullptr;
}

// Operations that differ only in how they are `Prepared` share the loops of one `Op`.
template <class Prepared, class Op, class In, class Out>
constexpr ElementwiseKernel kBinary = {prepare<Prepared>, by_row<Op, In, Out, 2>,
                                       by_lane<Op, In, Out, 2>};

const ElementwiseKernel* select_fixed_point_binary(Binary, Type input, Type output, Rounding);

}  // namespace jq::JQ_ISA
