// What a launch needs to know of the current device.
#pragma once

#include <cuda_runtime_api.h>

namespace jq::cuda {

struct Gpu {
  int multiprocessors = 1, shared_bytes = 0;  // The second is what one thread block may have.

  Gpu() {
    int device = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  }
};

// Every GPU from Ampere on lets a thread block have so much.
constexpr int kLeastSharedBytes = 99 << 10;

}  // namespace jq::cuda
