#include "runtime/executor.h"

#include <new>

namespace jq {
namespace {

// There are more tasks than threads, so that a thread that starts late still takes a share.
constexpr int64_t kTasksPerThread = 8;
// A thread's share must take this long to repay waking it.
constexpr double kMinCycles = 30000;

}  // namespace

Executor::~Executor() {
  if (team_) disband(team_);
}

void Executor::settle_on(int64_t threads) {
  threads_ = std::clamp(threads, woken_, threads_);
  wake(threads_);
}

void Executor::wake(int64_t threads) {
  if (threads <= woken_) return;
  if (!team_) team_ = std::make_shared<Team>(threads_);
  recruit(*pool_, team_, threads - std::exchange(woken_, threads));
}

void Executor::share(int64_t count, int64_t threads, int64_t scratch_bytes, Worker worker) {
  if (count == 0) return;
  const Round round = {worker, count, std::min({count, threads, threads_}), scratch_bytes};
  wake(round.members);
  Claims all(count);
  if (!(round.members > 1 ? team_->lead(round) : round.serve(all))) throw std::bad_alloc();
}

void Executor::run(int64_t count, Task<int64_t> task) {
  share(count, threads_, 0, [&task](Claims& claims, uint8_t*) { claims.for_each(task); });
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

}  // namespace jq
