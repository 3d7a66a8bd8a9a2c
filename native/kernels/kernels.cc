#include "kernels/select.h"

#define JQ_QUOTE(name) #name
#define JQ_NAME(name) JQ_QUOTE(name)

namespace jq::JQ_ISA {

extern const Kernels kKernels = {
    JQ_NAME(JQ_ISA),
    select_quantize,
    select_dequantize,
    select_requantize,
    select_output_stage,
    select_fake_quantize,
    select_fake_quantize_gradient,
    select_extent,
    params_for_extent,
    look_up,
};

}  // namespace jq::JQ_ISA
