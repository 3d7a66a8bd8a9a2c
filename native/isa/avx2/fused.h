// The fused kernels (see portable/fused.h) for AVX2.
#pragma once

#include "isa/x86/fused_widening.h"

namespace jq::JQ_ISA {

constexpr int kFusedVectors = 2, kFusedSums = 12;

}  // namespace jq::JQ_ISA
