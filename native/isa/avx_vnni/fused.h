// The fused kernels (see portable/fused.h) for AVX-VNNI.
#pragma once

#include "isa/x86/fused_vnni.h"

namespace jq::JQ_ISA {

constexpr int kFusedVectors = 2, kFusedSums = 12;

}  // namespace jq::JQ_ISA
