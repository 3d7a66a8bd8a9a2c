// What the threads of one call share: who has which part of the current round of work.
//
// The caller leads. A helper may start late or never, so nobody waits for a thread, only for work
// that was claimed. Each member gets the same part of every round, where its cache is warm, and
// then takes what the others have left.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <type_traits>

namespace jq {

// A lambda that must not throw. Unlike std::function, it never allocates. It borrows a large one,
// and copies a small one, which saves another thread the wait for the caller's stack.
template <class... Arguments>
class Task {
 public:
  Task() = default;
  template <class Lambda>
  Task(const Lambda& lambda) {
    if constexpr (sizeof lambda <= sizeof held_ && std::is_trivially_copyable_v<Lambda>) {
      new (held_) Lambda(lambda);
      call_ = [](const void* at, Arguments... arguments) noexcept {
        (*static_cast<const Lambda*>(at))(arguments...);
      };
    } else {
      *this = [&lambda](Arguments... arguments) { lambda(arguments...); };
    }
  }
  void operator()(Arguments... arguments) const { call_(held_, arguments...); }

 private:
  void (*call_)(const void*, Arguments...) noexcept;
  alignas(void*) char held_[3 * sizeof(void*)];
};

class Claims;
// It gets its indices, and scratch memory that its thread keeps.
using Worker = Task<Claims&, uint8_t*>;

// The indices below `count`, for the first `members` of a team.
struct Round {
  Worker worker;
  int64_t count, members, scratch_bytes;

  // A claim costs an atomic operation, and finer ones would not balance the threads any better.
  int64_t batch_size() const {
    constexpr int64_t kBatchesPerMember = 64;
    return (count - 1) / (members * kBatchesPerMember) + 1;
  }
  // Gives false, and skips the work, if this thread has no scratch.
  bool serve(Claims&) const;
};

class Team {
 public:
  explicit Team(int64_t size) : shares_(new Share[size]) {}

  // Returns once the round's work is done, or false if some of it was skipped.
  bool lead(const Round&);
  // Serves rounds until it is dismissed. At most `size - 1` threads may call it, and never the
  // leader's.
  void help();
  void dismiss() { is_dismissed_.store(true, std::memory_order_relaxed); }

 private:
  friend class Claims;
  // Some processors fetch cache lines in pairs.
  static constexpr int kApart = 128;
  struct alignas(8) Batches {
    uint32_t begin, end;

    int64_t size() const { return end - begin; }
  };
  struct alignas(kApart) Share {
    std::atomic<Batches> left{{0, 0}};
    Round round;  // It may be read only while one holds a claim, which keeps the round open.
  };

  // Both give the batches that were claimed, which may be none.
  static Batches claim_first(Share&);
  static Batches claim_last_half(Share&);
  // Runs a worker on these batches, and on what is left of the share if that is its own. Gives
  // how many that made.
  int64_t work(Share&, Batches, bool is_own);

  const std::unique_ptr<Share[]> shares_;
  std::atomic<bool> is_dismissed_{false}, has_skipped_{false};
  std::atomic<int64_t> joined_{1};
  // These count batches over all rounds: those that helpers have done, and those that they are to
  // do.
  alignas(kApart) std::atomic<int64_t> helped_{0};
  alignas(kApart) int64_t awaited_ = 0;
};

// The indices for one call of a worker, which follow each other. A thread may get several calls.
class Claims {
 public:
  // A thread that works alone gets them all.
  explicit Claims(int64_t count) : count_(count), batch_size_(count) {}

  // A worker must call this once.
  template <class Visit>
  void for_each(Visit visit) {
    do {
      const int64_t end = std::min(count_, batches_.end * batch_size_);
      for (int64_t index = batches_.begin * batch_size_; index < end; ++index) visit(index);
      done_ += batches_.size();
    } while (own_ && (batches_ = Team::claim_first(*own_)).size() > 0);
  }

 private:
  friend class Team;

  Team::Share* own_ = nullptr;
  Team::Batches batches_ = {0, 1};
  int64_t count_, batch_size_, done_ = 0;
};

}  // namespace jq
