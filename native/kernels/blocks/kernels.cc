#include "blocks.h"

namespace jq::JQ_ISA {

extern constexpr BlockKernels kBlockKernels = {kOctetRows,      kSpills,      quantize_rows,
                                               multiply_blocks, add_outliers, finish_rows};

}  // namespace jq::JQ_ISA
