#include "runtime/parallel_for.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "runtime/sizes.h"

namespace jq {
namespace {

// Below this, waking another thread takes longer than the work.
constexpr int64_t kMinRangeSize = 1 << 16;
// More tasks than threads, so that a thread that starts late still takes a share.
constexpr int64_t kTasksPerThread = 8;

// A thread's share must take this long to repay waking it.
constexpr double kMinCycles = 30000;

// Shared with the helpers, which may start after the call has returned and then find nothing to do.
struct Work {
  const std::function<void(int64_t)>* task;
  int64_t count;
  std::atomic<int64_t> claimed{0}, finished{0};

  void drain() {
    for (int64_t index; (index = claimed.fetch_add(1, std::memory_order_relaxed)) < count;) {
      (*task)(index);
      finished.fetch_add(1, std::memory_order_release);
    }
  }
};

}  // namespace

void parallel_for(xla::ffi::ThreadPool& pool, int64_t count,
                  const std::function<void(int64_t)>& task) {
  const int64_t helpers = count > 1 ? std::min(count, pool.num_threads()) - 1 : 0;
  if (helpers <= 0) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  const auto work = std::make_shared<Work>();
  work->task = &task;
  work->count = count;
  for (int64_t i = 0; i < helpers; ++i) pool.Schedule([work] { work->drain(); });
  work->drain();
  // The caller may itself be a thread of the pool. It waits only for tasks that are already
  // running, never for a helper still in the queue, so a full pool cannot deadlock.
  while (work->finished.load(std::memory_order_acquire) < count) std::this_thread::yield();
}

void parallel_for_ranges(xla::ffi::ThreadPool& pool, int64_t count, int64_t cost,
                         const std::function<void(int64_t, int64_t)>& task) {
  const int64_t most = count / divide_up(kMinRangeSize, std::max<int64_t>(cost, 1));
  if (most < 2) return task(0, count);
  const int64_t tasks = std::clamp<int64_t>(pool.num_threads() * kTasksPerThread, 1, most);
  const int64_t step = divide_up(count, tasks);
  parallel_for(pool, divide_up(count, step),
               [&](int64_t index) { task(index * step, std::min(count, (index + 1) * step)); });
}

void parallel_for_ranges(xla::ffi::ThreadPool& pool, int64_t size,
                         const std::function<void(int64_t, int64_t)>& task) {
  constexpr int64_t kUnit = 512;
  parallel_for_ranges(pool, divide_up(size, kUnit), kUnit, [&](int64_t begin, int64_t end) {
    task(begin * kUnit, std::min(size, end * kUnit));
  });
}

int64_t threads_for(xla::ffi::ThreadPool& pool, double cycles) {
  if (cycles < 2 * kMinCycles) return 1;
  return std::max(1.0, std::min<double>(cycles / kMinCycles, pool.num_threads()));
}

void parallel_work(xla::ffi::ThreadPool& pool, int64_t threads, int64_t count,
                   const std::function<void(Claims&)>& worker) {
  Claims claims(count, threads);
  std::atomic<bool> failed{false};
  parallel_for(pool, std::min(threads, count), [&](int64_t) {
    try {
      if (claims.are_left()) worker(claims);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  });
  if (failed) throw std::bad_alloc();
}

}  // namespace jq
