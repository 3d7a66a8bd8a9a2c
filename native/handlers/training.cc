// Handlers of fake quantization and its gradient.
#include "handlers/registry.h"
#include "runtime/dispatch.h"
#include "runtime/elementwise.h"
#include "runtime/reduction.h"

namespace jq {
namespace {

ffi::Error fake_quantize(ffi::ThreadPool pool, std::string_view backend, std::string_view rounding,
                         int32_t qmin, int32_t qmax, Buffer x, Buffer scale, Buffer zero_point,
                         Result y) {
  return reporting_errors("fake_quantize", [&] {
    const Type type = type_of(*y);
    run_elementwise(pool, dispatch(backend).kernels.fake_quantize(type, parse_rounding(rounding)),
                    {typed(x, type, "x")},
                    {typed(scale, kFloat, "scale"), typed(zero_point, kFloat, "zero_point")},
                    code_range(type, qmin, qmax), *y);
  });
}

ffi::Error gradient(ffi::ThreadPool pool, std::string_view backend, std::string_view rounding,
                    int32_t qmin, int32_t qmax, Buffer x, Buffer scale, Buffer zero_point,
                    Buffer cotangent, Result of_x, Result of_scale, Result of_zero_point) {
  return reporting_errors("fake_quantize_gradient", [&] {
    const Type type = type_of(*of_x);
    run_reduction(pool,
                  dispatch(backend).kernels.fake_quantize_gradient(type, parse_rounding(rounding)),
                  Combine::kSum, of_x->dimensions(),
                  {typed(x, type, "x"), typed(cotangent, type, "cotangent")},
                  {typed(scale, kFloat, "scale"), typed(zero_point, kFloat, "zero_point")},
                  code_range(type, qmin, qmax), &*of_x,
                  {typed(*of_scale, kFloat, "a sum"), typed(*of_zero_point, kFloat, "a sum")});
  });
}

JQ_REGISTER_TARGET(jaxquant_fake_quantize_v1, fake_quantize,
                   with_buffers<3, 1>(bind_rounding_call()));
JQ_REGISTER_TARGET(jaxquant_fake_quantize_gradient_v1, gradient,
                   with_buffers<4, 3>(bind_rounding_call()));

}  // namespace
}  // namespace jq
