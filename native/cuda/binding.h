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

// The attribute `backend` names an instruction set, which means nothing here.
inline ffi::Ffi* bind_cuda(const char* name, size_t operands, size_t results,
                           void (*handler)(cudaStream_t, const CustomCall&)) {
  return bind<ffi::PlatformStream<cudaStream_t>>(name, operands, results, handler,
                                                 {ffi::Traits::kCmdBufferCompatible});
}

}  // namespace jq::cuda
