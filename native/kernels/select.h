// Turns run-time types and modes into template arguments. Each function calls `choose` with a value
// whose type carries the answer, or returns null if there is none.
#pragma once

#include "kernels/memory.h"

namespace jq::JQ_ISA {

template <Rounding kValue>
struct RoundingTag {
  static constexpr Rounding value = kValue;
};

template <class Choose>
auto with_float(Type type, Choose choose) {
  return type == Type::kFloat32    ? choose(float{})
         : type == Type::kFloat16  ? choose(Float16{})
         : type == Type::kBfloat16 ? choose(Bfloat16{})
                                   : nullptr;
}

template <class Choose>
auto with_input_code(Type type, Choose choose) {
  return type == Type::kInt8     ? choose(int8_t{})
         : type == Type::kUint8  ? choose(uint8_t{})
         : type == Type::kInt16  ? choose(int16_t{})
         : type == Type::kUint16 ? choose(uint16_t{})
                                 : nullptr;
}

// Results are clamped before they are stored, so only their width matters.
template <class Choose>
auto with_output_code(Type type, Choose choose) {
  return type == Type::kInt8 || type == Type::kUint8     ? choose(uint8_t{})
         : type == Type::kInt16 || type == Type::kUint16 ? choose(uint16_t{})
                                                         : nullptr;
}

template <class Choose>
auto with_float_rounding(Rounding rounding, Choose choose) {
  return rounding == Rounding::kHalfEven     ? choose(RoundingTag<Rounding::kHalfEven>{})
         : rounding == Rounding::kHalfAway   ? choose(RoundingTag<Rounding::kHalfAway>{})
         : rounding == Rounding::kTowardZero ? choose(RoundingTag<Rounding::kTowardZero>{})
                                             : nullptr;
}

template <class Choose>
auto with_fixed_point_rounding(Rounding rounding, Choose choose) {
  return rounding == Rounding::kDouble     ? choose(RoundingTag<Rounding::kDouble>{})
         : rounding == Rounding::kDoubleUp ? choose(RoundingTag<Rounding::kDoubleUp>{})
         : rounding == Rounding::kSingle   ? choose(RoundingTag<Rounding::kSingle>{})
                                           : nullptr;
}

template <class Choose>
auto with_rounding(Rounding rounding, Choose choose) {
  return rounding >= Rounding::kDouble ? with_fixed_point_rounding(rounding, choose)
                                       : with_float_rounding(rounding, choose);
}

template <class Choose>
auto with_product_rounding(Rounding rounding, Choose choose) {
  return rounding == Rounding::kFloat64 ? choose(RoundingTag<Rounding::kFloat64>{})
                                        : with_rounding(rounding, choose);
}

// What kernels.cc gathers; each is defined beside its kernel.
const ElementwiseKernel* select_quantize(Type input, Type output, Rounding);
const ElementwiseKernel* select_dequantize(Type input, Type output);
const ElementwiseKernel* select_requantize(Type input, Type output, Rounding);
const ElementwiseKernel* select_output_stage(Type output, Rounding);
const ElementwiseKernel* select_fake_quantize(Type, Rounding);
const ElementwiseKernel* select_fake_quantize_gradient(Type, Rounding);
const ElementwiseKernel* select_extent(Type);
void params_for_extent(float* above, float* below, int64_t count, CodeRange, bool symmetric);
void lstm_gates(const LstmStep&);
void look_up(const uint8_t* entries, const uint8_t* input, uint8_t* output, int64_t size);
void wide_look_up(const uint16_t* entries, const uint16_t* input, uint16_t* output, int64_t size);
const WideFinishKernel* select_wide_finish(Type output, Rounding);
const FinishKernel* select_quick_finish(Rounding);
const FinishKernel* select_finish(Type output, Rounding);
const ElementwiseKernel* select_binary(Binary, Type input, Type output, Rounding);
void pool(const WindowRun&, Combine, void* output, int64_t stride);
void sum_columns(const uint8_t* codes, bool is_signed, int64_t rows, int64_t width, int64_t columns,
                 int32_t* sums);
const ElementwiseKernel* select_round_sums(Type output, Rounding);
SoftmaxKernel select_softmax(Type output, Rounding, bool logarithm);
void normalize_row(const FloatRow&, Type input, Type output, Normalization);
void wide_softmax(const WideSoftmaxRow&, Type input, Type output);
void masked_softmax(const FloatRow&, Type input, Type output);
const ResizeKernel* select_resize(Type, Rounding);

}  // namespace jq::JQ_ISA
