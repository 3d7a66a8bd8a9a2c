// The fused kernels (see portable/fused.h) for AVX-512.
#pragma once

#include "isa/x86/fused_widening.h"

namespace jq::JQ_ISA {

constexpr int kFusedVectors = 4, kFusedSums = 24;

}  // namespace jq::JQ_ISA
