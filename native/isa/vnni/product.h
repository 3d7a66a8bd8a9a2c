// Products (see portable/product.h) for AVX-512 VNNI.
#pragma once

#include "isa/x86/vnni.h"

namespace jq::JQ_ISA {

constexpr int kTileRows = 6, kTilePanels = 4;
constexpr int kProductsPerCycle = 128;

}  // namespace jq::JQ_ISA

#include "kernels/product/quads.h"
