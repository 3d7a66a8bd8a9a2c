// The scale of one block of a float row.
#pragma once

#include "isa/base.h"

namespace jq::JQ_ISA {

constexpr int32_t kMaxRowCode = 127;
constexpr float kLeastRowScale = 0x1p-125f;

// As `quantize_dynamic` chooses it, from the bits of the greatest magnitude. NaN if that is not
// finite.
JQ_INLINE float row_scale(int32_t greatest) {
  constexpr int32_t kInfinity = 0x7f800000, kNan = 0x7fc00000;
  constexpr float kMost = 0x1.fffffcp127f / kMaxRowCode;
  if (greatest >= kInfinity) return bit_cast<float>(int32_t{kNan});
  if (greatest < bit_cast<int32_t>(0x1p-126f)) return 1;
  const float scale = bit_cast<float>(greatest) / kMaxRowCode;
  return scale < kLeastRowScale ? kLeastRowScale : scale > kMost ? kMost : scale;
}

}  // namespace jq::JQ_ISA
