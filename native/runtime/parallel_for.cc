#include "runtime/parallel_for.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

namespace jq {
namespace {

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

}  // namespace jq
