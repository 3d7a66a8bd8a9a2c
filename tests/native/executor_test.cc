// Drives the executor on pools that behave badly. test_executor.py builds it with ThreadSanitizer.
#include "runtime/executor.h"

#include <chrono>
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

namespace {

enum class Start { kAtOnce, kLate, kNever, kAfterTheCall };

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
  int failures = !a_helper_serves_every_round();
  for (const Start start : {Start::kAtOnce, Start::kLate, Start::kNever, Start::kAfterTheCall}) {
    for (const int64_t size : {1, 2, 3, 16}) {
      bool right[2];
      std::thread other([&] { right[1] = rounds_are_right(size, start, 1); });
      right[0] = rounds_are_right(size, start, 0);
      other.join();
      failures += !right[0] + !right[1];
    }
  }
  std::printf("%d failures\n", failures);
  return failures;
}
