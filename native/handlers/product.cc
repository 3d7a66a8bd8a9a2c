// The handler of matrix products and convolutions.
#include "handlers/registry.h"
#include "runtime/layer.h"

namespace jq {
namespace {

ffi::Error product(ffi::ThreadPool pool, std::string_view backend, std::string_view rounding,
                   int32_t qmin, int32_t qmax, Sizes window, Sizes strides, Sizes dilation,
                   Sizes padding, int64_t groups, bool packed, float low, float high, Buffer input,
                   Buffer input_scale, Buffer input_zero_point, Buffer weights, Buffer weight_scale,
                   Buffer weight_zero_point, Buffer bias, Buffer scale, Buffer zero_point,
                   Result result) {
  return reporting_errors("product", [&] {
    const Backend& chosen = dispatch(backend);
    if (result->element_count() == 0) return;
    const LayerOperands operands = {
        input, input_scale, input_zero_point, weights, weight_scale, weight_zero_point,
        bias,  scale,       zero_point,       *result};
    const LayerOptions options = {
        {window, strides, dilation, padding},     groups, packed, parse_rounding(rounding),
        code_range(type_of(*result), qmin, qmax), low,    high};
    const Layer layer(chosen, operands, options);
    advise_huge_pages(*result);
    (layer.is_depthwise ? run_depthwise : run_product)(pool, layer);
  });
}

JQ_REGISTER_TARGET(jaxquant_product_v1, product,
                   with_buffers<9, 1>(with_window(bind_rounding_call())
                                          .Attr<int64_t>("groups")
                                          .Attr<bool>("packed")
                                          .Attr<float>("low")
                                          .Attr<float>("high")));

}  // namespace
}  // namespace jq
