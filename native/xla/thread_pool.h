// The executor that borrows XLA's threads.
#pragma once

#include <memory>
#include <thread>

#include "runtime/executor.h"
#include "xla/ffi/api/ffi.h"

namespace jq {

class PoolExecutor final : public Executor {
 public:
  explicit PoolExecutor(xla::ffi::ThreadPool& pool) : pool_(pool) {}

  int64_t threads() const override { return std::max<int64_t>(1, pool_.num_threads()); }

  void run(int64_t count, Task<int64_t> task) override {
    const int64_t helpers = count > 1 ? std::min(count, threads()) - 1 : 0;
    if (helpers == 0) return Work(task, count).drain();
    const auto work = std::make_shared<Work>(task, count);
    try {
      for (int64_t i = 0; i < helpers; ++i) pool_.Schedule([work] { work->drain(); });
    } catch (const std::bad_alloc&) {
      // Helpers may be running already, so the work goes on with fewer of them.
    }
    work->drain();
    // The caller may itself be a thread of the pool. It waits only for tasks that are already
    // running, never for a helper still in the queue, so a full pool cannot deadlock.
    while (work->finished.load(std::memory_order_acquire) < count) std::this_thread::yield();
  }

 private:
  // The helpers share this, since they may start after the call has returned, and find no work.
  struct Work {
    Work(Task<int64_t> task, int64_t count) : task(task), count(count) {}

    void drain() {
      for (int64_t index; (index = claimed.fetch_add(1, std::memory_order_relaxed)) < count;) {
        task(index);
        finished.fetch_add(1, std::memory_order_release);
      }
    }

    const Task<int64_t> task;
    const int64_t count;
    std::atomic<int64_t> claimed{0}, finished{0};
  };
  xla::ffi::ThreadPool& pool_;
};

}  // namespace jq
