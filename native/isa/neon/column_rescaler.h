// Rescales a column's sums (see portable/column_rescaler.h), for every NEON set.
#pragma once

#include "kernels/fused/base.h"

namespace jq::JQ_ISA {

JQ_INLINE void make_column_fields(const ByteStage&, int64_t bias, int32_t multiplier, int32_t shift,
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
  static JQ_INLINE Bytes pack(const I32* four, int16_t zero_point) {
    return pack_bytes(four, zero_point);
  }
};

template <class Finish>
JQ_INLINE void with_rescaler(const ByteStage& stage, Finish finish) {
  if (stage.rounding == Rounding::kDouble) return finish(Tag<ColumnRescaler<Rounding::kDouble>>{});
  if (stage.rounding == Rounding::kSingle) return finish(Tag<ColumnRescaler<Rounding::kSingle>>{});
  finish(Tag<ColumnRescaler<Rounding::kDoubleUp>>{});
}

}  // namespace jq::JQ_ISA
