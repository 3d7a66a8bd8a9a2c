// Shares work between threads, without knowing whose they are.
#pragma once

#include <utility>

#include "runtime/aligned.h"
#include "runtime/recruiting.h"

namespace jq {

// The threads of one call. Once woken, they stay awake for as long as it lives.
class Executor {
 public:
  // Without a pool, the calling thread does everything.
  explicit Executor(ThreadPool* pool = nullptr)
      : pool_(pool), threads_(pool ? std::max<int64_t>(1, pool->threads()) : 1) {}
  Executor(const Executor&) = delete;
  ~Executor();

  int64_t threads() const { return threads_; }
  // Wakes helpers ahead of their work, up to this many threads in all, and will wake no others.
  void settle_on(int64_t threads);
  // Runs the worker on at most `threads` threads, and returns once it has visited every index below
  // `count`. The calling thread may visit all of them. It throws if a thread has no scratch.
  void share(int64_t count, int64_t threads, int64_t scratch_bytes, Worker);
  // Runs task(0) to task(count - 1).
  void run(int64_t count, Task<int64_t> task);

 private:
  void wake(int64_t threads);

  ThreadPool* const pool_;
  int64_t threads_, woken_ = 1;
  std::shared_ptr<Team> team_;  // The helpers share it, since they may leave after the call.
};

// With fewer cheap elements than this, waking another thread takes longer than the work.
constexpr int64_t kMinRangeSize = 1 << 16;

// Runs task(begin, end) over `count` items, each as much work as `cost` cheap elements.
void parallel_for_ranges(Executor&, int64_t count, int64_t cost, Task<int64_t, int64_t> task);
// Runs task(begin, end) over `size` cheap elements, in ranges that start on whole tables.
void parallel_for_ranges(Executor&, int64_t size, Task<int64_t, int64_t> task);

// The plan of work whose threads each keep state and scratch memory from one index to the next.
struct Job {
  int64_t count = 0, threads = 1, scratch_bytes = 0;

  // Takes as many of the available threads as so many processor cycles are worth.
  void choose_threads(int64_t available, double cycles);
  // Sets aside an aligned piece of each thread's scratch memory, and returns its offset.
  int64_t reserve(int64_t bytes) {
    return std::exchange(scratch_bytes, scratch_bytes + round_up(bytes, kCacheLine));
  }
  void run(Executor& executor, Worker worker) const {
    executor.share(count, threads, scratch_bytes, worker);
  }
};

}  // namespace jq
