#include "product.h"

namespace jq::JQ_ISA {

extern const ProductKernels kProductKernels = {
    kTileRows, kStagedWidth, kSignedRows, kProductsPerCycle, stage_rows,
    multiply,  sum_rows,     pack_panels, correct,           depthwise,
};

}  // namespace jq::JQ_ISA
