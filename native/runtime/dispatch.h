// The choice of instruction set, made each time a call runs.
#pragma once

#include <atomic>
#include <deque>
#include <string_view>

#include "kernels/product/api.h"

namespace jq {

struct Backend {
  const char* name;
  const Kernels& kernels;
  const ProductKernels& product;
  // A matrix unit is slower than vectors on fewer rows or less depth than this.
  const ProductKernels& thin_product;
  int64_t min_rows, min_depth;

  const ProductKernels& product_for(int64_t rows, int64_t depth) const {
    return rows < min_rows || depth < min_depth ? thin_product : product;
  }
};

struct CountedBackend : Backend {
  std::atomic<int64_t> calls{0};  // lets a test prove that these kernels ran

  explicit CountedBackend(const Backend& backend) : Backend(backend) {}
};

inline std::atomic<int64_t> cuda_calls{0};

// Those that this processor can run, best first.
std::deque<CountedBackend>& usable_backends();

// Finds a back end by name, or the best one for "auto", and counts a call to it.
const Backend& dispatch(std::string_view name);

}  // namespace jq
