#include "runtime/executor.h"

#include <new>

namespace jq {
namespace {

// There are more tasks than threads, so that a thread that starts late still takes a share.
constexpr int64_t kTasksPerThread = 8;
// A thread's share must take this long to repay waking it.
constexpr double kMinCycles = 30000;

// Each thread keeps its scratch memory, since fresh pages cost more than a small layer takes.
// The result is null if that memory is too small and cannot grow.
uint8_t* thread_scratch(int64_t size) noexcept try {
  thread_local AlignedBytes scratch;
  if (scratch.size() < size) scratch = AlignedBytes(size);
  return scratch.data();
} catch (const std::bad_alloc&) {
  return nullptr;
}

}  // namespace

Executor::~Executor() {
  if (team_) team_->dismiss();
}

void Executor::settle_on(int64_t threads) {
  threads_ = std::clamp(threads, woken_, threads_);
  wake(threads_);
}

void Executor::wake(int64_t threads) {
  if (threads <= woken_) return;
  if (!team_) team_ = std::make_shared<Team>(threads_);
  for (; woken_ < threads; ++woken_) pool_->schedule([team = team_] { team->help(); });
}

void Executor::share(int64_t count, int64_t threads, Task<Claims&> worker) {
  // A claim costs an atomic operation, and finer ones would not balance the threads any better.
  constexpr int64_t kBatchesPerThread = 64;
  const int64_t members = std::min({count, threads, threads_});
  if (members > 1) {
    wake(members);
    team_->lead({worker, count, members, divide_up(count, members * kBatchesPerThread)});
  } else if (count > 0) {
    Claims all(count);
    worker(all);
  }
}

void Executor::run(int64_t count, Task<int64_t> task) {
  share(count, threads_, [task](Claims& claims) { claims.for_each(task); });
}

void parallel_for_ranges(Executor& executor, int64_t count, int64_t cost,
                         Task<int64_t, int64_t> task) {
  const int64_t most = count / divide_up(kMinRangeSize, std::max<int64_t>(cost, 1));
  if (most < 2) return task(0, count);
  const int64_t step = divide_up(count, std::min(executor.threads() * kTasksPerThread, most));
  executor.run(divide_up(count, step),
               [&](int64_t index) { task(index * step, std::min(count, (index + 1) * step)); });
}

void parallel_for_ranges(Executor& executor, int64_t size, Task<int64_t, int64_t> task) {
  constexpr int64_t kUnit = kTableSize;
  parallel_for_ranges(executor, divide_up(size, kUnit), kUnit, [&](int64_t begin, int64_t end) {
    task(begin * kUnit, std::min(size, end * kUnit));
  });
}

void Job::choose_threads(int64_t available, double cycles) {
  threads = std::max(1.0, std::min<double>(cycles / kMinCycles, available));
}

void Job::run(Executor& executor, Task<Claims&, uint8_t*> worker) const {
  std::atomic<bool> lacks_scratch{false};
  executor.share(count, threads, [&](Claims& claims) {
    if (uint8_t* scratch = thread_scratch(scratch_bytes)) return worker(claims, scratch);
    lacks_scratch = true;
    claims.for_each([](int64_t) {});
  });
  if (lacks_scratch) throw std::bad_alloc();
}

}  // namespace jq
