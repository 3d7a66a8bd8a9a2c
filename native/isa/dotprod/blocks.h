// Weights in blocks (see portable/blocks.h) for NEON with the dot-product extension.
#pragma once

#include "isa/dotprod/halves.h"

namespace jq::JQ_ISA {

constexpr int kOctetRows = 4, kOctetSums = 16;
constexpr bool kSpills = false, kSumsIn16Bits = false;

}  // namespace jq::JQ_ISA

#include "kernels/blocks/quads.h"
