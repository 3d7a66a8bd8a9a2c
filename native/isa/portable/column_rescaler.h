// Rescales the sums of kLanes columns, whose shifts are not negative, nor zero for `single`. This
// file is the specification.
#pragma once

#include "isa/integer_rescaler.h"

namespace jq::JQ_ISA {

// Prepares one column. Its sums are to start from the first field.
JQ_INLINE void make_column_fields(const ByteStage& stage, int64_t bias, int32_t multiplier,
                                  int32_t shift, uint32_t* fields) {
  make_integer_fields(stage, bias, multiplier, shift, fields);
}

// Calls `finish` with the tag of the stage's rescaler. One is made from the fields, and is called
// on sums. Its `pack` takes four of those results and the zero point to saturated uint8 codes.
template <class Finish>
JQ_INLINE void with_rescaler(const ByteStage& stage, Finish finish) {
  if (stage.rounding == Rounding::kDouble) return finish(Tag<IntegerRescaler<true>>{});
  finish(Tag<IntegerRescaler<false>>{});
}

}  // namespace jq::JQ_ISA
