// What the files of CUDA handlers share.
#pragma once

#include <cuda_runtime_api.h>

#include "runtime/dispatch.h"
#include "xla/call.h"

namespace jq::cuda {

// Counts a call whose kernels were enqueued, and throws if one could not be.
inline void check_launches() {
  cuda_calls.fetch_add(1, std::memory_order_relaxed);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(error) +
                             ". JAXQUANT_BACKEND=jnp runs without these kernels");
  }
}

// The attribute `backend` names an instruction set, which means nothing here. The operators that
// check a call's operands get the portable one.
inline ffi::Ffi* bind_cuda(const Operator& op, void (*handler)(cudaStream_t, const jq::Call&)) {
  const auto serve = [&op, handler](cudaStream_t stream, const Attributes& attributes,
                                    Tensors operands, Tensors results) {
    handler(stream,
            {op, operands, results, attributes.options_of(op), find_backend("portable"), 1});
  };
  return bind<ffi::PlatformStream<cudaStream_t>>(op, serve, {ffi::Traits::kCmdBufferCompatible});
}

#define JQ_LIST_CUDA_TARGET(name, described, ...)                                             \
  [[maybe_unused]] const void* const name##_handler = targets["cuda"][(described).target()] = \
      reinterpret_cast<void*>(+[](XLA_FFI_CallFrame* frame) {                                 \
        static const ffi::Ffi* handler = bind_cuda(described, __VA_ARGS__);                   \
        return handler->Call(frame);                                                          \
      })
// Lists a target that has the operands of the named operator.
#define JQ_CUDA_TARGET(name, ...) JQ_LIST_CUDA_TARGET(name, find_operator(#name), __VA_ARGS__)
// Lists the function of this name, which checks its own buffers and takes these attributes.
#define JQ_CUDA_ONLY_TARGET(name, attributes)                             \
  const Operator& name##_operator =                                       \
      *new Operator{#name, Operator::kTarget, {}, 0, attributes, {}, {}}; \
  JQ_LIST_CUDA_TARGET(name, name##_operator, name)

}  // namespace jq::cuda
