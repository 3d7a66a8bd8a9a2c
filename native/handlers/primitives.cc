// Handlers of quantize, dequantize, requantize and the output stage.
#include "handlers/registry.h"
#include "runtime/dispatch.h"
#include "runtime/elementwise.h"

namespace jq {
namespace {

ffi::Error quantize(ffi::ThreadPool pool, std::string_view backend, std::string_view rounding,
                    int32_t qmin, int32_t qmax, Buffer x, Buffer scale, Buffer zero_point,
                    Result codes) {
  return reporting_errors("quantize", [&] {
    const Type output = type_of(*codes);
    run_elementwise(
        pool, dispatch(backend).kernels.quantize(type_of(x), output, parse_rounding(rounding)), {x},
        {typed(scale, kFloat, "scale"), typed(zero_point, kFloat, "zero_point")},
        code_range(output, qmin, qmax), *codes);
  });
}

ffi::Error dequantize(ffi::ThreadPool pool, std::string_view backend, Buffer codes, Buffer scale,
                      Buffer zero_point, Result x) {
  return reporting_errors("dequantize", [&] {
    run_elementwise(pool, dispatch(backend).kernels.dequantize(type_of(codes), type_of(*x)),
                    {codes}, {typed(scale, kFloat, "scale"), typed(zero_point, kInt, "zero_point")},
                    {}, *x);
  });
}

ffi::Error requantize(ffi::ThreadPool pool, std::string_view backend, std::string_view rounding,
                      int32_t qmin, int32_t qmax, Buffer input, Buffer input_scale,
                      Buffer input_zero_point, Buffer scale, Buffer zero_point, Result codes) {
  return reporting_errors("requantize", [&] {
    const Type output = type_of(*codes);
    const Kernels& kernels = dispatch(backend).kernels;
    run_through_table(pool, kernels,
                      kernels.requantize(type_of(input), output, parse_rounding(rounding)), input,
                      {typed(input_scale, kFloat, "input scale"),
                       typed(input_zero_point, kInt, "input zero_point"),
                       typed(scale, kFloat, "scale"), typed(zero_point, kFloat, "zero_point")},
                      code_range(output, qmin, qmax), *codes);
  });
}

ffi::Error output_stage(ffi::ThreadPool pool, std::string_view backend, std::string_view rounding,
                        int32_t qmin, int32_t qmax, Buffer acc, Buffer bias, Buffer multiplier,
                        Buffer shift, Buffer zero_point, Buffer min, Buffer max, Result codes) {
  return reporting_errors("output_stage", [&] {
    const Type output = type_of(*codes);
    run_elementwise(pool, dispatch(backend).kernels.output_stage(output, parse_rounding(rounding)),
                    {typed(acc, kInt, "acc")},
                    {typed(bias, kInt, "bias"), typed(multiplier, kInt, "multiplier"),
                     typed(shift, kInt, "shift"), typed(zero_point, kInt, "zero_point"),
                     typed(min, kInt, "min"), typed(max, kInt, "max")},
                    code_range(output, qmin, qmax), *codes);
  });
}

JQ_REGISTER_TARGET(jaxquant_quantize_v1, quantize, with_buffers<3, 1>(bind_rounding_call()));
JQ_REGISTER_TARGET(jaxquant_dequantize_v1, dequantize, with_buffers<3, 1>(bind_call()));
JQ_REGISTER_TARGET(jaxquant_requantize_v1, requantize, with_buffers<5, 1>(bind_rounding_call()));
JQ_REGISTER_TARGET(jaxquant_output_stage_v1, output_stage,
                   with_buffers<7, 1>(bind_rounding_call()));

}  // namespace
}  // namespace jq
