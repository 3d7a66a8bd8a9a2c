// Asks the operating system for huge pages.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "runtime/tensor.h"

namespace jq {

// A large result is fresh memory, whose page faults can cost more than the arithmetic.
inline void advise_huge_pages([[maybe_unused]] Tensor result) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 2 << 20, kMinPages = 4;  // Fewer do not repay the system call.
  if (result.bytes() < kMinPages * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(result.data);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (start + result.bytes()) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // This hint may fail.
#endif
}

}  // namespace jq
