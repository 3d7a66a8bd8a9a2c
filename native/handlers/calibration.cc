// Handlers that measure data: its extent, and quantization with parameters chosen from that.
#include <cstring>

#include "handlers/registry.h"
#include "runtime/dispatch.h"
#include "runtime/elementwise.h"
#include "runtime/parallel_for.h"
#include "runtime/reduction.h"

namespace jq {
namespace {

void measure(ffi::ThreadPool& pool, const Kernels& kernels, const Buffer& x, const Buffer& above,
             const Buffer& below) {
  run_reduction(pool, kernels.extent(type_of(x)), Combine::kMax, x.dimensions(), {x}, {}, {},
                nullptr, {above, below});
}

ffi::Error extent(ffi::ThreadPool pool, std::string_view backend, Buffer x, Result above,
                  Result below) {
  return reporting_errors("extent", [&] {
    measure(pool, dispatch(backend), x, typed(*above, kFloat, "a result"),
            typed(*below, kFloat, "a result"));
  });
}

ffi::Error quantize_dynamic(ffi::ThreadPool pool, std::string_view backend,
                            std::string_view rounding, int32_t qmin, int32_t qmax, bool symmetric,
                            Buffer x, Result codes, Result scale, Result zero_point) {
  return reporting_errors("quantize_dynamic", [&] {
    const Kernels& kernels = dispatch(backend);
    const CodeRange range = code_range(type_of(*codes), qmin, qmax);
    const size_t count = scale->element_count();
    require(zero_point->element_count() == count, "scale and zero_point differ in size");
    // The parameters' buffers hold the extent first. Both hold floats until the last step.
    measure(pool, kernels, x, typed(*scale, kFloat, "scale"),
            typed(*zero_point, kInt, "zero_point"));
    float* scales = static_cast<float*>(scale->untyped_data());
    float* zero_points = static_cast<float*>(zero_point->untyped_data());
    parallel_for_ranges(pool, count, [&](int64_t begin, int64_t end) {
      kernels.params_for_extent(scales + begin, zero_points + begin, end - begin, range, symmetric);
    });
    run_elementwise(pool, kernels.quantize(type_of(x), type_of(*codes), parse_rounding(rounding)),
                    {x}, {*scale, *zero_point}, range, *codes);
    for (size_t i = 0; i < count; ++i) {
      const auto code = static_cast<int32_t>(zero_points[i]);
      std::memcpy(zero_points + i, &code, sizeof code);
    }
  });
}

JQ_REGISTER_TARGET(jaxquant_extent_v1, extent, with_buffers<1, 2>(bind_call()));
JQ_REGISTER_TARGET(jaxquant_quantize_dynamic_v1, quantize_dynamic,
                   with_buffers<1, 3>(bind_rounding_call().Attr<bool>("symmetric")));

}  // namespace
}  // namespace jq
