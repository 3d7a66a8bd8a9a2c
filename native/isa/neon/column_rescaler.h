// Rescales a column's sums (see portable/fused.h), for every NEON set.
#pragma once

#include "kernels/fused/base.h"

namespace jq::JQ_ISA {

constexpr bool kRoundsOnceApart = true;

JQ_INLINE void make_column_fields(Rounding, int64_t bias, int32_t multiplier, int32_t shift,
                                  uint32_t* fields) {
  fields[0] = bias, fields[1] = multiplier, fields[2] = -shift;
}

template <Rounding kRounding>
struct ColumnRescaler {
  I32 multiplier, left_shift;

  template <class Fields>
  JQ_INLINE explicit ColumnRescaler(Fields fields) : multiplier(fields[1]), left_shift(fields[2]) {}

  JQ_INLINE I32 operator()(I32 sum) const {
    I32 product = doubling_high_multiply<kRounding != Rounding::kSingle>(sum, multiplier);
    // vrshl rounds ties up. One less sends the negative ones away from zero, if there is a shift.
    if constexpr (kRounding == Rounding::kDouble) {
      product = vsraq_n_s32(product, product & left_shift, 31);
    }
    return vrshlq_s32(product, left_shift);
  }
};

}  // namespace jq::JQ_ISA
