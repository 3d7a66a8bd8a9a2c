// What the kernels of two quantized inputs share.
#pragma once

#include "kernels/binary_parameters.h"
#include "kernels/elementwise.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {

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
const ElementwiseKernel* select_xnnpack_binary(Binary, Type input, Type output);

}  // namespace jq::JQ_ISA
