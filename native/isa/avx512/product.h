// Products (see portable/product.h) for AVX-512.
#pragma once

#include "isa/x86/widening.h"

namespace jq::JQ_ISA {

constexpr int kTileRows = 12, kTilePanels = 2;

}  // namespace jq::JQ_ISA

#include "kernels/product/quads.h"
