// Tries to load a kernel, which needs machine code for the GPU, or PTX that its driver can compile.
#pragma once

#include <cuda_runtime.h>

namespace jq::cuda {

inline bool loads(void (*kernel)(), int device) {
  int previous = 0;
  cudaFuncAttributes attributes;
  const bool has_driver = cudaGetDevice(&previous) == cudaSuccess;
  const bool is_loaded = has_driver && cudaSetDevice(device) == cudaSuccess &&
                         cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess;
  if (has_driver) cudaSetDevice(previous);
  cudaGetLastError();  // A later launch must not report this failure as its own.
  return is_loaded;
}

}  // namespace jq::cuda
