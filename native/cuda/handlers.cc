// The CUDA handlers of the targets in native/handlers that have a kernel here.
#include <algorithm>

#include "cuda/api.h"
#include "handlers/registry.h"
#include "runtime/dispatch.h"

namespace jq::cuda {
namespace {

using Shape = ffi::Span<const int64_t>;

// The input comes first.
Layout make_layout(Shape shape, std::initializer_list<Buffer> operands, void* output,
                   CodeRange range) {
  Layout layout = {};
  layout.input = operands.begin()->untyped_data();
  layout.output = output;
  layout.range = range;
  layout.size = 1;
  int64_t strides[kMaxOperands];
  for (size_t i = 0; i < operands.size(); ++i) {
    require_broadcasts(operands.begin()[i], shape);
    strides[i] = 1;
    if (i > 0) layout.parameters[i - 1] = static_cast<int32_t*>(operands.begin()[i].untyped_data());
  }
  unsigned stored_before = ~0u;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    unsigned stored = 0;
    for (size_t i = 0; i < operands.size(); ++i)
      stored |= (operands.begin()[i].dimensions()[axis] != 1) << i;
    if (stored != stored_before) {
      require(layout.rank < kMaxRank, "the operands broadcast along too many axes");
      for (size_t i = 0; i < operands.size(); ++i)
        layout.strides[i][layout.rank] = stored >> i & 1 ? strides[i] : 0;
      layout.sizes[layout.rank++] = 1;
    }
    for (size_t i = 0; i < operands.size(); ++i)
      strides[i] *= operands.begin()[i].dimensions()[axis];
    layout.sizes[layout.rank - 1] *= shape[axis];
    layout.size *= shape[axis];
    stored_before = stored;
  }
  return layout;
}

void run(Launch launch, const Call& call) {
  cuda_calls.fetch_add(1, std::memory_order_relaxed);
  require(launch != nullptr, "no kernel takes these dtypes with this rounding");
  if (call.layout.size > 0) launch(call);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(error) +
                             ". JAXQUANT_BACKEND=jnp gives the same results without these kernels");
  }
}

struct Rounded {
  std::string_view rounding = "half_even";
  int32_t qmin = 0, qmax = 0;
};

Call make_call(cudaStream_t stream, Rounded options, std::initializer_list<Buffer> operands,
               const Buffer& result) {
  const Type output = type_of(result);
  const CodeRange range = code_range(output, options.qmin, options.qmax);
  return {stream, make_layout(result.dimensions(), operands, result.untyped_data(), range),
          type_of(*operands.begin()), output, parse_rounding(options.rounding)};
}

template <Launch (*kSelect)(const Call&)>
ffi::Error from_floats(cudaStream_t stream, std::string_view, std::string_view rounding,
                       int32_t qmin, int32_t qmax, Buffer x, Buffer scale, Buffer zero_point,
                       Result result) {
  return reporting_errors(kSelect == select_quantize ? "quantize" : "fake_quantize", [&] {
    const Call call = make_call(
        stream, {rounding, qmin, qmax},
        {x, typed(scale, kFloat, "scale"), typed(zero_point, kFloat, "zero_point")}, *result);
    run(kSelect(call), call);
  });
}

ffi::Error dequantize(cudaStream_t stream, std::string_view, Buffer codes, Buffer scale,
                      Buffer zero_point, Result x) {
  return reporting_errors("dequantize", [&] {
    const Call call = make_call(
        stream, {}, {codes, typed(scale, kFloat, "scale"), typed(zero_point, kInt, "zero_point")},
        *x);
    run(select_dequantize(call), call);
  });
}

ffi::Error requantize(cudaStream_t stream, std::string_view, std::string_view rounding,
                      int32_t qmin, int32_t qmax, Buffer input, Buffer input_scale,
                      Buffer input_zero_point, Buffer scale, Buffer zero_point, Result codes) {
  return reporting_errors("requantize", [&] {
    const Call call =
        make_call(stream, {rounding, qmin, qmax},
                  {input, typed(input_scale, kFloat, "input scale"),
                   typed(input_zero_point, kInt, "input zero_point"), typed(scale, kFloat, "scale"),
                   typed(zero_point, kFloat, "zero_point")},
                  *codes);
    run(select_requantize(call), call);
  });
}

ffi::Error output_stage(cudaStream_t stream, std::string_view, std::string_view rounding,
                        int32_t qmin, int32_t qmax, Buffer acc, Buffer bias, Buffer multiplier,
                        Buffer shift, Buffer zero_point, Buffer min, Buffer max, Result codes) {
  return reporting_errors("output_stage", [&] {
    const Call call =
        make_call(stream, {rounding, qmin, qmax},
                  {acc, typed(bias, kInt, "bias"), typed(multiplier, kInt, "multiplier"),
                   typed(shift, kInt, "shift"), typed(zero_point, kInt, "zero_point"),
                   typed(min, kInt, "min"), typed(max, kInt, "max")},
                  *codes);
    run(select_output_stage(call), call);
  });
}

void require_measurable(const Buffer& x, const Buffer& first, const Buffer& second) {
  require(x.element_count() > 0, "x is empty");
  require(first.dimensions() == second.dimensions(), "the results' shapes do not match");
}

ffi::Error extent(cudaStream_t stream, std::string_view, Buffer x, Result above, Result below) {
  return reporting_errors("extent", [&] {
    require_measurable(x, *above, *below);
    const Call call = make_call(
        stream, {}, {x, typed(*above, kFloat, "a result"), typed(*below, kFloat, "a result")}, x);
    run(select_extent(call), call);
  });
}

ffi::Error quantize_dynamic(cudaStream_t stream, std::string_view, std::string_view rounding,
                            int32_t qmin, int32_t qmax, bool symmetric, Buffer x, Result codes,
                            Result scale, Result zero_point) {
  return reporting_errors("quantize_dynamic", [&] {
    require_measurable(x, *scale, *zero_point);
    require(codes->dimensions() == x.dimensions(), "the results' shapes do not match");
    const Call call = make_call(
        stream, {rounding, qmin, qmax},
        {x, typed(*scale, kFloat, "scale"), typed(*zero_point, kInt, "zero_point")}, *codes);
    run(select_quantize_dynamic(call, symmetric), call);
  });
}

// The back end names an instruction set, which means nothing here.
auto bind_stream() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Attr<std::string_view>(
      "backend");
}

auto bind_rounding_stream() {
  return bind_stream()
      .Attr<std::string_view>("rounding")
      .Attr<int32_t>("qmin")
      .Attr<int32_t>("qmax");
}

#define JQ_REGISTER_CUDA_TARGET(name, handler, ...)                                          \
  XLA_FFI_DEFINE_HANDLER(name, handler, (__VA_ARGS__), {ffi::Traits::kCmdBufferCompatible}); \
  [[maybe_unused]] const bool name##_is_registered = targets()["cuda"].emplace(#name, name).second

JQ_REGISTER_CUDA_TARGET(jaxquant_quantize_v1, from_floats<select_quantize>,
                        with_buffers<3, 1>(bind_rounding_stream()));
JQ_REGISTER_CUDA_TARGET(jaxquant_fake_quantize_v1, from_floats<select_fake_quantize>,
                        with_buffers<3, 1>(bind_rounding_stream()));
JQ_REGISTER_CUDA_TARGET(jaxquant_dequantize_v1, dequantize, with_buffers<3, 1>(bind_stream()));
JQ_REGISTER_CUDA_TARGET(jaxquant_requantize_v1, requantize,
                        with_buffers<5, 1>(bind_rounding_stream()));
JQ_REGISTER_CUDA_TARGET(jaxquant_output_stage_v1, output_stage,
                        with_buffers<7, 1>(bind_rounding_stream()));
JQ_REGISTER_CUDA_TARGET(jaxquant_extent_v1, extent, with_buffers<1, 2>(bind_stream()));
JQ_REGISTER_CUDA_TARGET(jaxquant_quantize_dynamic_v1, quantize_dynamic,
                        with_buffers<1, 3>(bind_rounding_stream().Attr<bool>("symmetric")));

}  // namespace
}  // namespace jq::cuda
