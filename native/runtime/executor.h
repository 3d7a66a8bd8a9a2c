// Shares work between threads, without knowing whose they are.
#pragma once

#include <atomic>
#include <utility>

#include "runtime/tensor.h"

namespace jq {

// A borrowed lambda that must not throw. Unlike std::function, it never allocates.
template <class... Arguments>
class Task {
 public:
  template <class Lambda>
  Task(const Lambda& lambda)
      : lambda_(&lambda), call_([](const void* at, Arguments... arguments) noexcept {
          (*static_cast<const Lambda*>(at))(arguments...);
        }) {}
  void operator()(Arguments... arguments) const { call_(lambda_, arguments...); }

 private:
  const void* lambda_;
  void (*call_)(const void*, Arguments...) noexcept;
};

struct Executor {
  virtual int64_t threads() const = 0;
  // Returns once task(0) to task(count - 1) have run. The calling thread may run all of them.
  virtual void run(int64_t count, Task<int64_t> task) = 0;
};

// With fewer cheap elements than this, waking another thread takes longer than the work.
constexpr int64_t kMinRangeSize = 1 << 16;

// Runs task(begin, end) over `count` items, each as much work as `cost` cheap elements.
void parallel_for_ranges(Executor&, int64_t count, int64_t cost, Task<int64_t, int64_t> task);
// Runs task(begin, end) over `size` cheap elements, in ranges that start on whole tables.
void parallel_for_ranges(Executor&, int64_t size, Task<int64_t, int64_t> task);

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

constexpr int64_t kCacheLine = 64;

// The plan of work whose threads each keep state and scratch memory from one index to the next.
struct Job {
  int64_t count = 0, threads = 1, scratch_bytes = 0;

  // Takes as many of the available threads as so many processor cycles are worth.
  void choose_threads(int64_t available, double cycles);
  // Sets aside an aligned piece of each thread's scratch memory, and returns its offset.
  int64_t reserve(int64_t bytes) {
    return std::exchange(scratch_bytes, scratch_bytes + round_up(bytes, kCacheLine));
  }
  // Runs worker(claims, scratch) on each thread. It throws only if the caller has no scratch.
  void run(Executor&, Task<Claims&, uint8_t*> worker) const;
};

}  // namespace jq
