#include "fused.h"

namespace jq::JQ_ISA {

extern constexpr FusedKernels kFusedKernels = {
    kSignedRows, prepare_stage, select_fused_product, select_fused_depthwise, copy_rows,
    interleave,  transpose};

}  // namespace jq::JQ_ISA
