// What the threads of one call share: who has which part of the current round of work.
//
// The caller leads. A helper may start late or never, so nobody waits for a thread, only for work
// that was claimed. Each member gets the same part of every round, where its cache is warm, and
// then takes what the others have left.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace jq {

// A borrowed lambda that must not throw. Unlike std::function, it never allocates.
template <class... Arguments>
class Task {
 public:
  Task() = default;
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

class Claims;

// The indices below `count`, for the first `members` of a team. They are claimed in batches.
struct Round {
  Task<Claims&> worker;
  int64_t count, members, batch_size;
};

class Team {
 public:
  explicit Team(int64_t size) : shares_(new Share[size]) {}

  // Returns once the round's work is done.
  void lead(const Round&);
  // Serves rounds until it is dismissed. At most `size - 1` threads may call it.
  void help();
  void dismiss() { is_dismissed_.store(true, std::memory_order_relaxed); }

 private:
  friend class Claims;
  // Some processors fetch cache lines in pairs.
  static constexpr int kApart = 128;
  struct alignas(8) Batches {
    uint32_t begin, end;
  };
  struct alignas(kApart) Share {
    std::atomic<Batches> left{{0, 0}};
    Round round;  // It may be read only while one holds a claim, which keeps the round open.
  };

  bool claim_own(int64_t member, int64_t& batch);
  bool steal(int64_t member, int64_t& batch);
  void work(int64_t member, int64_t first_batch);

  const std::unique_ptr<Share[]> shares_;
  std::atomic<bool> is_dismissed_{false};
  std::atomic<int64_t> joined_{1};
  alignas(kApart) std::atomic<int64_t> finished_{0};
  alignas(kApart) int64_t handed_out_ = 0;
};

// The indices that one thread gets. Most follow the one before.
class Claims {
 public:
  // A thread that works alone gets them all.
  explicit Claims(int64_t count) : count_(count), batch_size_(count) {}

  // A worker must call this once.
  template <class Visit>
  void for_each(Visit visit) {
    do {
      const int64_t begin = batch_ * batch_size_;
      for (int64_t index = begin; index < begin + batch_size_ && index < count_; ++index) {
        visit(index);
      }
      ++done_;
    } while (team_ && (team_->claim_own(member_, batch_) || team_->steal(member_, batch_)));
  }

 private:
  friend class Team;

  Team* team_ = nullptr;
  int64_t count_, batch_size_, member_ = 0, batch_ = 0, done_ = 0;
};

}  // namespace jq
