// What the kernels of a FloatRow share.
#pragma once

#include "kernels/affine.h"
#include "kernels/elementwise.h"
#include "kernels/panel.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {

// Calls visit(codes), with the row's codes in their own type.
template <class Visit>
JQ_INLINE void with_codes(const FloatRow& row, Type type, Visit visit) {
  with_input_code(type, [&](auto code) JQ_LAMBDA {
    visit(static_cast<const decltype(code)*>(row.codes));
    return nullptr;
  });
}

// Quantizes real_at(i) for each vector of the row, which may reach kStep past its end.
template <class RealAt>
JQ_INLINE void store_row(const FloatRow& row, Type type, RealAt real_at) {
  const auto quantize =
      Quantizer<Rounding::kHalfAway>::make(splat(row.scale), splat(row.zero_point), row.range);
  const Mode mode = {row.range, any(quantize.needs_general())};
  const int64_t size = row.size;
  with_output_code(type, [&](auto code) JQ_LAMBDA {
    auto* output = static_cast<decltype(code)*>(row.output);
    for (int64_t at = 0; at < size; at += kStep) {
      I32 step[kUnroll];
      JQ_UNROLL
      for (int i = 0; i < kUnroll; ++i) step[i] = quantize(real_at(at + i * kLanes), mode);
      store_within(output + at, step, size - at);
    }
    return nullptr;
  });
}

}  // namespace jq::JQ_ISA
