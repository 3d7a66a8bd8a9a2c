// Weights in blocks (see portable/blocks.h) with VNNI, for either vector width.
#pragma once

#include "isa/x86/vnni.h"
#include "kernels/blocks/base.h"

namespace jq::JQ_ISA {

constexpr int kOctetRows = kLanes == 16 ? 6 : 4, kOctetSums = kLanes == 16 ? 24 : 8;
constexpr bool kSpills = false, kSumsIn16Bits = false;
constexpr int kByteOffset = 128;

// Here the weights are the unsigned operand.
JQ_INLINE void add_half(I32& sums, I32 weights, const int8_t* codes, int half) {
  add_quads(sums, weights, splat(load_as<int32_t>(codes + half * kQuad)));
}

}  // namespace jq::JQ_ISA

#include "kernels/blocks/quads.h"
