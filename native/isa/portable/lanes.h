// Operations across the lanes of kLanes vectors. This file is their specification.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

constexpr int kRegisters = 16;

// Lane j of vector i changes places with lane i of vector j.
JQ_INLINE void transpose_lanes(F32*) {}
// Lane i of the result is the sum of the lanes of vector i, in any order.
JQ_INLINE F32 sum_each(const F32* vectors) { return *vectors; }

}  // namespace jq::JQ_ISA
