#include "kernels/attention/base.h"

namespace jq::JQ_ISA {

extern constexpr AttentionKernels kAttentionKernels = {
    narrow, load_query, few_rows_scratch, attend_few, merge, many_rows_scratch, attend_many};

}  // namespace jq::JQ_ISA
