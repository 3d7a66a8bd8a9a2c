#include "blocks.h"

namespace jq::JQ_ISA {

static_assert(kOctetRows <= kMaxTileRows);

extern constexpr BlockKernels kBlockKernels = {kOctetRows,      kSpills,      quantize_rows,
                                               multiply_blocks, add_outliers, finish_rows};

}  // namespace jq::JQ_ISA
