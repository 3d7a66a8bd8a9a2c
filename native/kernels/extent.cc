// How far data reaches above and below zero, and the parameters that span it.
#include "kernels/affine.h"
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
  JQ_INLINE I32 unusual() const { return splat(0); }
  JQ_INLINE F32 operator()(const F32* inputs, Mode, Totals& maxima) const {
    const auto is_finite = (bit_cast<I32>(inputs[0]) & INT32_MAX) < 0x7f800000;
    maxima.first = is_finite ? max(maxima.first, inputs[0]) : maxima.first;
    maxima.second = is_finite ? max(maxima.second, -inputs[0]) : maxima.second;
    return inputs[0];
  }
};

// docs/numerics.md defines this, under "Choosing parameters".
JQ_INLINE void span(F32& above_then_scale, F32& below_then_zero_point, CodeRange range,
                    bool symmetric) {
  const F32 above = above_then_scale, below = below_then_zero_point, zero = splat(0.0f);
  const F32 qmin = to_float(splat(range.min)), qmax = to_float(splat(range.max));
  const F32 steps = symmetric ? qmax : qmax - qmin;
  const F32 width = !symmetric ? above + below : range.min < 0 ? max(above, below) : above;
  F32 scale = width <= __FLT_MAX__ ? width / steps : (above * 0.5f + below * 0.5f) / (steps * 0.5f);
  scale = width < __FLT_MIN__ ? splat(1.0f) : clamp(scale, splat(0x1p-125f), splat(0x1p126f));
  const F32 zero_point = symmetric ? zero : to_float(nearest_code(qmin + below / scale, range));
  above_then_scale = min(scale, 0x1.fffffcp127f / max(qmax - zero_point, zero_point - qmin));
  below_then_zero_point = zero_point;
}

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
