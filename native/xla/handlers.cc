// The CPU's handlers. Each prepares an operator's plan from one call, and runs it once.
#include "operators/binary.h"
#include "operators/block_product.h"
#include "operators/dequantize.h"
#include "operators/fake_quantize.h"
#include "operators/float_rows.h"
#include "operators/look_up.h"
#include "operators/output_stage.h"
#include "operators/pool.h"
#include "operators/product.h"
#include "operators/quantize_dynamic.h"
#include "operators/requantize.h"
#include "operators/resize.h"
#include "operators/round_sums.h"
#include "operators/softmax.h"
#include "operators/weight_scale.h"
#include "operators/wide_softmax.h"
#include "runtime/huge_pages.h"
#include "xla/call.h"
#include "xla/thread_pool.h"

namespace jq {
namespace {

template <class Plan>
std::unique_ptr<double[]> workspace(const Plan& plan) {
  return std::unique_ptr<double[]>(new double[plan.workspace_size]);
}

struct CpuCall : CustomCall {
  const Backend& backend;
  Executor& executor;
  const Kernels& kernels = backend.kernels;

  // Runs a plan from the first operand to the only result.
  template <class Plan>
  void run(const Plan& plan) const {
    plan.run(executor, in[0].data, out[0].data);
  }

  // Serves the operators whose operands are one input and then its parameters.
  template <auto kPrepare, bool kMakesCodes = true>
  void unary() const {
    kPrepare(kernels, in[0], in.after(1), out[0], kMakesCodes ? code_options() : CodeOptions{})
        .run(executor, {{in[0].data}, out[0].data});
  }
  void binary() const {
    prepare_binary(kernels, binary_operation(), in, out[0], code_options())
        .run(executor, {{in[0].data, in[3].data}, out[0].data});
  }
  void gradient() const {
    const auto plan = prepare_fake_quantize_gradient(kernels, in[0], in[3], {&in[1], 2}, out[0],
                                                     {out[1], out[2]}, code_options());
    const WalkData data = {{in[0].data, in[3].data}, out[0].data};
    plan.run(executor, data, out[1].data, out[2].data, workspace(plan).get());
  }
  void extent() const {
    const auto plan = prepare_extent(kernels, in[0], out[0], out[1]);
    plan.run(executor, {{in[0].data}, nullptr}, out[0].data, out[1].data, workspace(plan).get());
  }
  void quantize_dynamic() const {
    const auto plan = prepare_quantize_dynamic(kernels, executor.threads(), in[0], out[0], out[1],
                                               out[2], code_options(), get<bool>("symmetric"));
    plan.run(executor, in[0].data, out[0].data, out[1].data, out[2].data, workspace(plan).get());
  }
  void look_up() const { run(prepare_look_up(kernels, in[0], in[1], out[0])); }
  void sum() const { run(prepare_sum(kernels, in[0], out[0])); }
  void pool() const { run(prepare_pool(kernels, executor.threads(), in[0], out[0], windows())); }
  void resize() const {
    run(prepare_resize(kernels, executor.threads(), in[0], in[1], in[2], out[0], rounding()));
  }
  void softmax() const {
    const bool logarithm = get<bool>("logarithm");
    run(prepare_softmax(kernels, in[0], in[1], in.after(2), out[0], code_options(), logarithm));
  }
  void wide_softmax() const {
    run(prepare_wide_softmax(kernels, executor.threads(), in[0], in[1], in.after(2), out[0],
                             range()));
  }
  template <bool kNormalizes>
  void float_rows() const {
    const void* data[kMaxBuffers];
    std::transform(in.begin(), in.end(), data, [](Tensor operand) { return operand.data; });
    prepare_float_rows(kernels, executor.threads(), in, out[0], range(),
                       kNormalizes ? std::optional(normalization()) : std::nullopt)
        .run(executor, data, out[0].data);
  }
  void weight_scale() const {
    const auto floats = [](Tensor tensor) { return static_cast<float*>(tensor.data); };
    prepare_weight_scale(in, out[0], out[1], out[2])
        .run({floats(in[0]), floats(in[1]), floats(in[2]), floats(in[3]), floats(in[4])},
             floats(out[0]), static_cast<int32_t*>(out[1].data), floats(out[2]));
  }
  void product() const {
    prepare_product(backend, executor.threads(), product_operands(), out[0], product_options())
        .run(executor, in[0].data, in[3].data, out[0].data);
  }
  void block_product() const {
    const auto plan =
        prepare_block_product(backend, executor.threads(), in, out, get<int64_t>("bits"));
    plan.run(executor, std::unique_ptr<uint8_t[]>(new uint8_t[plan.workspace_bytes]).get());
  }
};

ffi::Ffi* bind_cpu(const char* name, size_t operands, size_t results,
                   void (CpuCall::*handler)() const) {
  const auto serve = [=](ffi::ThreadPool& pool, const CustomCall& call) {
    const Backend& backend = find_backend(call.get<std::string_view>("backend"));
    backend.calls.fetch_add(1, std::memory_order_relaxed);
    if (std::none_of(call.out.begin(), call.out.end(), [](Spec s) { return s.size() > 0; })) return;
    advise_huge_pages(call.out[0]);
    XlaThreads threads(pool);
    Executor executor(&threads);
    (CpuCall{call, backend, executor}.*handler)();
  };
  return bind<ffi::ThreadPool>(name, operands, results, serve);
}

// The numbers are those of a target's operands and results.
JQ_TARGET(cpu, jaxquant_quantize_v1, 3, 1, &CpuCall::unary<prepare_quantize>);
JQ_TARGET(cpu, jaxquant_dequantize_v1, 3, 1, &CpuCall::unary<prepare_dequantize, false>);
JQ_TARGET(cpu, jaxquant_requantize_v1, 5, 1, &CpuCall::unary<prepare_requantize>);
JQ_TARGET(cpu, jaxquant_output_stage_v1, 7, 1, &CpuCall::unary<prepare_output_stage>);
JQ_TARGET(cpu, jaxquant_round_sums_v1, 7, 1, &CpuCall::unary<prepare_round_sums>);
JQ_TARGET(cpu, jaxquant_fake_quantize_v1, 3, 1, &CpuCall::unary<prepare_fake_quantize>);
JQ_TARGET(cpu, jaxquant_fake_quantize_gradient_v1, 4, 3, &CpuCall::gradient);
JQ_TARGET(cpu, jaxquant_extent_v1, 1, 2, &CpuCall::extent);
JQ_TARGET(cpu, jaxquant_quantize_dynamic_v1, 1, 3, &CpuCall::quantize_dynamic);
JQ_TARGET(cpu, jaxquant_binary_v1, 11, 1, &CpuCall::binary);
JQ_TARGET(cpu, jaxquant_look_up_v1, 2, 1, &CpuCall::look_up);
JQ_TARGET(cpu, jaxquant_wide_look_up_v1, 2, 1, &CpuCall::look_up);
JQ_TARGET(cpu, jaxquant_sum_v1, 1, 1, &CpuCall::sum);
JQ_TARGET(cpu, jaxquant_pool_v1, 1, 1, &CpuCall::pool);
JQ_TARGET(cpu, jaxquant_resize_v1, 3, 1, &CpuCall::resize);
JQ_TARGET(cpu, jaxquant_softmax_v1, 5, 1, &CpuCall::softmax);
JQ_TARGET(cpu, jaxquant_wide_softmax_v1, 5, 1, &CpuCall::wide_softmax);
JQ_TARGET(cpu, jaxquant_masked_softmax_v1, 6, 1, &CpuCall::float_rows<false>);
JQ_TARGET(cpu, jaxquant_normalize_v1, 7, 1, &CpuCall::float_rows<true>);
JQ_TARGET(cpu, jaxquant_weight_scale_v1, 5, 3, &CpuCall::weight_scale);
JQ_TARGET(cpu, jaxquant_product_v1, 9, 1, &CpuCall::product);
JQ_TARGET(cpu, jaxquant_wide_product_v1, 10, 1, &CpuCall::product);
JQ_TARGET(cpu, jaxquant_block_product_v1, kAnyNumber, kAnyNumber, &CpuCall::block_product);

}  // namespace
}  // namespace jq
