#include "kernels/select.h"

namespace jq::JQ_ISA {

extern const Kernels kKernels = {
    select_quantize,
    select_dequantize,
    select_requantize,
    select_output_stage,
    select_fake_quantize,
    select_fake_quantize_gradient,
    select_extent,
    params_for_extent,
    look_up,
    select_finish,
    select_quick_finish,
    select_binary,
    pool,
    sum_columns,
    select_softmax,
    select_resize,
};

}  // namespace jq::JQ_ISA
