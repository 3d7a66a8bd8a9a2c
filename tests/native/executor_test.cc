// Drives the executor on pools that behave badly. test_executor.py builds it with ThreadSanitizer.
#include "runtime/executor.h"

#include <chrono>
#include <cstdio>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

namespace {

enum class Start { kAtOnce, kLate, kInline, kNever, kAfterTheCall };

class Pool final : public jq::ThreadPool {
 public:
  Pool(int64_t size, Start start) : size_(size), start_(start) {}
  ~Pool() {
    for (const auto& task : queued_) {
      if (start_ == Start::kAfterTheCall) task();
    }
    for (std::thread& thread : running_) thread.join();
  }

  int64_t threads() const override { return size_; }
  void schedule(std::function<void()> task) override {
    if (start_ == Start::kInline) return task();
    if (start_ >= Start::kNever) return queued_.push_back(task);
    const std::chrono::microseconds delay(start_ == Start::kLate ? 300 * (1 + woken()) : 0);
    running_.emplace_back([=] { std::this_thread::sleep_for(delay), task(); });
  }
  int64_t woken() const { return queued_.size() + running_.size(); }

 private:
  const int64_t size_;
  const Start start_;
  std::vector<std::function<void()>> queued_;
  std::vector<std::thread> running_;
};

// Like Eigen's pool, it runs a task on the calling thread once its queue is full. Its one worker is
// busy with other things until `start_worker`.
class BoundedPool final : public jq::ThreadPool {
 public:
  BoundedPool(int64_t size, size_t capacity) : size_(size), capacity_(capacity) {}
  ~BoundedPool() {
    is_closed_ = true;
    if (worker_.joinable()) worker_.join();
  }

  int64_t threads() const override { return size_; }
  void schedule(std::function<void()> task) override {
    {
      const std::lock_guard lock(mutex_);
      ++scheduled;
      if (queue_.size() < capacity_) return queue_.push_back(std::move(task));
    }
    task();
  }
  void start_worker() {
    worker_ = std::thread([this] {
      while (!is_closed_) {
        if (const auto task = next()) task();
      }
    });
  }

  int64_t scheduled = 0;

 private:
  std::function<void()> next() {
    const std::lock_guard lock(mutex_);
    if (queue_.empty()) return nullptr;
    const std::function<void()> task = std::move(queue_.front());
    queue_.pop_front();
    return task;
  }

  const int64_t size_;
  const size_t capacity_;
  std::mutex mutex_;
  std::deque<std::function<void()>> queue_;
  std::atomic<bool> is_closed_{false};
  std::thread worker_;
};

// Makes so many short calls, each with an executor of its own.
bool calls_are_right(jq::ThreadPool& pool, int count) {
  for (int call = 0; call < count; ++call) {
    std::atomic<int64_t> total{0};
    jq::Executor(&pool).run(10, [&](int64_t index) { total += index; });
    if (total != 45) return false;
  }
  return true;
}

bool a_busy_pool_collects_no_tasks() {
  BoundedPool pool(4, 1024);
  return calls_are_right(pool, 4000) && pool.scheduled == 3;
}

bool a_full_queue_stops_no_call() {
  BoundedPool pool(8, 2);
  bool is_right = calls_are_right(pool, 100);
  pool.start_worker();
  std::thread other([&] { is_right &= calls_are_right(pool, 500); });
  const bool is_also_right = calls_are_right(pool, 500);
  other.join();
  return is_right && is_also_right;
}

// The second call schedules nothing, and cannot end without the task that the first one left.
bool a_waiting_task_serves_a_later_call() {
  BoundedPool pool(2, 1024);
  if (!calls_are_right(pool, 1)) return false;
  std::atomic<int> started{0};
  jq::Executor(&pool).run(2, [&](int64_t index) {
    if (index == 0) pool.start_worker();
    for (++started; started < 2;) std::this_thread::yield();
  });
  return pool.scheduled == 1;
}

// Each round reads what other threads wrote in the one before, with no lock but the executor's.
bool rounds_are_right(int64_t size, Start start, unsigned seed) {
  Pool pool(size, start);
  jq::Executor executor(&pool);
  std::mt19937 random(seed);
  std::vector<int64_t> before(1, 0);
  for (int64_t round = 1; round <= 200; ++round) {
    std::vector<int64_t> after(1 + random() % (round % 10 ? 20 : 3000), 0);
    const jq::Job job = {static_cast<int64_t>(after.size()), 1 + int64_t(random() % size), 64};
    job.run(executor, [&](jq::Claims& claims, uint8_t* scratch) {
      claims.for_each([&](int64_t index) {
        *scratch = 1;
        if (index % 7 == round % 50) std::this_thread::yield();
        after[index] += before[index * 13 % before.size()] + *scratch;
      });
    });
    if (std::count(after.begin(), after.end(), round) != job.count) return false;
    before = after;
  }
  return pool.woken() < size;
}

// Neither index returns until both have started, so one thread alone would hang.
bool a_helper_serves_every_round() {
  Pool pool(2, Start::kAtOnce);
  jq::Executor executor(&pool);
  for (int round = 0; round < 50; ++round) {
    std::atomic<int> started{0};
    std::thread::id owners[2];
    executor.run(2, [&](int64_t index) {
      owners[index] = std::this_thread::get_id();
      for (++started; started < 2;) std::this_thread::yield();
    });
    if (owners[0] != std::this_thread::get_id() || owners[1] == owners[0]) return false;
  }
  return pool.woken() == 1;
}

}  // namespace

int main() {
  int failures = !a_busy_pool_collects_no_tasks() + !a_full_queue_stops_no_call() +
                 !a_waiting_task_serves_a_later_call();
  for (const Start start :
       {Start::kAtOnce, Start::kLate, Start::kInline, Start::kNever, Start::kAfterTheCall}) {
    for (const int64_t size : {1, 2, 3, 16}) {
      bool right[2];
      std::thread other([&] { right[1] = rounds_are_right(size, start, 1); });
      right[0] = rounds_are_right(size, start, 0);
      other.join();
      failures += !right[0] + !right[1];
    }
  }
  // This comes last, to show that no task which a pool dropped still counts as waiting.
  failures += !a_helper_serves_every_round();
  std::printf("%d failures\n", failures);
  return failures;
}
