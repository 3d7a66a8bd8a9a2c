// Products (see portable/product.h) for AVX2.
#pragma once

#include "isa/x86/widening.h"

namespace jq::JQ_ISA {

constexpr int kTileRows = 4, kTilePanels = 1;

}  // namespace jq::JQ_ISA

#include "kernels/product/quads.h"
