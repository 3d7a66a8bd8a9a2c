// How far data reaches above and below zero, and the parameters that span it.
#include "kernels/primitives.h"
#include "kernels/reduction.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

struct Extent {
  static constexpr int kInputs = 1;
  static constexpr bool kHasOutput = false;
  static constexpr Combine kCombine = Combine::kMax;

  I32 unused;  // a table needs a column

  static JQ_INLINE Extent prepare(Parameters, CodeRange) { return {splat(0)}; }
  JQ_INLINE I32 needs_general() const { return splat(0); }
  JQ_INLINE F32 operator()(const F32* inputs, Mode, Totals& maxima) const {
    const auto is_finite = (bit_cast<I32>(inputs[0]) & INT32_MAX) < 0x7f800000;
    maxima.first = is_finite ? max(maxima.first, inputs[0]) : maxima.first;
    maxima.second = is_finite ? max(maxima.second, -inputs[0]) : maxima.second;
    return inputs[0];
  }
};

}  // namespace

const ElementwiseKernel* select_extent(Type type) {
  return with_float(type, [](auto real) { return &kReduction<Extent, decltype(real)>; });
}

void params_for_extent(float* above, float* below, int64_t count, CodeRange range, bool symmetric) {
  const auto span_at = [&](int64_t at, uint64_t bytes) JQ_LAMBDA {
    F32 first = {}, second = {};
    __builtin_memcpy(&first, above + at, bytes);
    __builtin_memcpy(&second, below + at, bytes);
    span(first, second, range, symmetric);
    __builtin_memcpy(above + at, &first, bytes);
    __builtin_memcpy(below + at, &second, bytes);
  };
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) span_at(at, sizeof(F32));
  if (at < count) span_at(at, (count - at) % kLanes * sizeof(float));
}

}  // namespace jq::JQ_ISA
