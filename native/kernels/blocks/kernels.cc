#include "blocks.h"

namespace jq::JQ_ISA {

extern constexpr BlockKernels kBlockKernels = {kOctetRows, quantize_rows, multiply_blocks,
                                               add_outliers, finish_row};

}  // namespace jq::JQ_ISA
