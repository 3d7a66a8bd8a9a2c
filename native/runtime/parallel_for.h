#pragma once

#include <algorithm>
#include <atomic>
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

// Hands out indices in runs, which shorten towards the end so that the threads finish together.
class Claims {
 public:
  Claims(int64_t count, int64_t threads) : count_(count), shares_(threads > 1 ? 2 * threads : 1) {}

  bool are_left() const { return next_.load(std::memory_order_relaxed) < count_; }

  template <class Visit>
  void for_each(Visit visit) {
    for (int64_t begin; (begin = next_.load(std::memory_order_relaxed)) < count_;) {
      const int64_t end = begin + std::max<int64_t>(1, (count_ - begin) / shares_);
      if (!next_.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
      for (; begin < end; ++begin) visit(begin);
    }
  }

 private:
  const int64_t count_, shares_;
  std::atomic<int64_t> next_{0};
};

// How many threads work of about so many processor cycles is worth.
int64_t threads_for(xla::ffi::ThreadPool& pool, double cycles);

// Runs `worker` on up to `threads` threads, for work that keeps state from one index to the next.
// A worker may run out of memory, which is then thrown here.
void parallel_work(xla::ffi::ThreadPool& pool, int64_t threads, int64_t count,
                   const std::function<void(Claims&)>& worker);

}  // namespace jq
