// Whether this build has code that a GPU and its driver can run.
#pragma once

namespace jq::cuda {

// The device is numbered as CUDA numbers it. The products are compiled for newer GPUs than the
// primitives are, so each has its own answer.
bool runs_primitives(int device);
bool runs_products(int device);

}  // namespace jq::cuda
