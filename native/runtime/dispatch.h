// The choice of instruction set, which is made in the process that runs a call.
#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <vector>

#include "kernels/blocks/api.h"
#include "kernels/fused/api.h"
#include "kernels/product/api.h"

namespace jq {

struct Backend {
  Backend(const char* name, const Kernels& kernels, const ProductKernels& product,
          const FusedKernels& fused, const BlockKernels& blocks)
      : name(name), kernels(kernels), product(product), fused(fused), blocks(blocks) {}

  const char* name;
  const Kernels& kernels;
  const ProductKernels& product;
  const FusedKernels& fused;
  const BlockKernels& blocks;
  // A matrix unit is slower than these vector kernels on fewer rows or less depth than this.
  const ProductKernels* thin_product = nullptr;
  int64_t min_rows = 0, min_depth = 0;
  mutable std::atomic<int64_t> calls{0};  // With this, a test can prove that these kernels ran.

  const ProductKernels& product_for(int64_t rows, int64_t depth) const {
    return rows < min_rows || depth < min_depth ? *thin_product : product;
  }
};

inline std::atomic<int64_t> cuda_calls{0};
// This counts the products that ran on the fused kernels outside the stages of a plan.
inline std::atomic<int64_t> fused_products{0};

// Lists the extensions that this processor has and its operating system enables.
const std::vector<std::string>& cpu_features();

// Lists the back ends that this processor can run, best first.
std::deque<Backend>& usable_backends();

// Finds a back end by name, or the best one for "auto".
const Backend& find_backend(std::string_view name);

}  // namespace jq
