#pragma once

#include <cstdint>
#include <functional>

#include "xla/ffi/api/ffi.h"

namespace jq {

// Runs task(0) to task(count - 1) on the calling thread and XLA's pool. A task must not throw.
void parallel_for(xla::ffi::ThreadPool& pool, int64_t count,
                  const std::function<void(int64_t)>& task);

// Runs task(begin, end) over consecutive ranges of `size` cheap elements. The ranges start at
// multiples of 512.
void parallel_for_ranges(xla::ffi::ThreadPool& pool, int64_t size,
                         const std::function<void(int64_t, int64_t)>& task);

// The same over `count` items, each of which is as much work as `cost` cheap elements.
void parallel_for_ranges(xla::ffi::ThreadPool& pool, int64_t count, int64_t cost,
                         const std::function<void(int64_t, int64_t)>& task);

}  // namespace jq
