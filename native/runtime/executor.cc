#include "runtime/executor.h"

#include <new>
#include <vector>

namespace jq {
namespace {

// There are more tasks than threads, so that a thread that starts late still takes a share.
constexpr int64_t kTasksPerThread = 8;
// A thread's share must take this long to repay waking it.
constexpr double kMinCycles = 30000;

// Each thread keeps its scratch memory, since fresh pages cost more than a small layer takes.
// The result is null if that memory is too small and cannot grow.
uint8_t* thread_scratch(int64_t size) noexcept try {
  struct alignas(kCacheLine) Line {
    uint8_t bytes[kCacheLine];
  };
  thread_local std::vector<Line> lines;
  if (const size_t count = size / kCacheLine + 1; lines.size() < count) lines.assign(count, {});
  return lines.front().bytes;
} catch (const std::bad_alloc&) {
  return nullptr;
}

}  // namespace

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
  Claims claims(count, threads);
  const auto work = [&](int64_t) {
    if (!claims.are_left()) return;
    if (uint8_t* scratch = thread_scratch(scratch_bytes)) worker(claims, scratch);
  };
  if (threads > 1) executor.run(std::min(threads, count), work);
  work(0);  // A thread without scratch claims nothing, and leaves its share to the caller.
  if (claims.are_left()) throw std::bad_alloc();
}

}  // namespace jq
