// Products (see portable/product.h) for AVX-VNNI.
#pragma once

#include "isa/x86/vnni.h"

namespace jq::JQ_ISA {

constexpr int kTileRows = 6, kTilePanels = 1;
constexpr int kProductsPerCycle = 64;

}  // namespace jq::JQ_ISA

#include "kernels/product/quads.h"
