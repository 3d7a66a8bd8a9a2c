// This file is compiled for the same GPUs as the products are.
#include "cuda/probe.cuh"
#include "cuda/probe.h"

namespace jq::cuda {
namespace {

__global__ void do_nothing() {}

}  // namespace

bool runs_products(int device) { return loads(do_nothing, device); }

}  // namespace jq::cuda
