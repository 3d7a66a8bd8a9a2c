#include "runtime/team.h"

#include <thread>

namespace jq {
namespace {

// Spins for a few microseconds, and then gives way: the thread that it waits for may need the core.
template <class Condition>
void wait_until(Condition condition) {
  constexpr int kSpins = 256;
  for (int spins = 0; !condition(); spins += spins < kSpins) {
    if (spins == kSpins) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");  // `yield` takes no time on most cores.
#endif
  }
}

}  // namespace

void Team::lead(const Round& round) {
  const int64_t batches = (round.count + round.batch_size - 1) / round.batch_size;
  const auto start = [&](int64_t member) {
    return static_cast<uint32_t>((batches * member + round.members - 1) / round.members);
  };
  for (int64_t member = round.members - 1; member >= 0; --member) {
    shares_[member].round = round;
    // The leader keeps its first batch, so that it always has a claim to start from.
    shares_[member].left.store({start(member) + (member == 0), start(member + 1)},
                               std::memory_order_release);
  }
  handed_out_ += batches;
  work(0, 0);
  wait_until([&] { return finished_.load(std::memory_order_acquire) == handed_out_; });
}

void Team::help() {
  const int64_t member = joined_.fetch_add(1, std::memory_order_relaxed);
  for (int64_t batch;; work(member, batch)) {
    bool has_claim = false;
    wait_until([&] {
      return (has_claim = claim_own(member, batch)) ||
             is_dismissed_.load(std::memory_order_relaxed);
    });
    if (!has_claim) return;
  }
}

bool Team::claim_own(int64_t member, int64_t& batch) {
  auto& left = shares_[member].left;
  for (Batches seen = left.load(std::memory_order_relaxed); seen.begin < seen.end;) {
    if (left.compare_exchange_weak(seen, {seen.begin + 1, seen.end}, std::memory_order_acquire,
                                   std::memory_order_relaxed)) {
      batch = seen.begin;
      return true;
    }
  }
  return false;
}

// Takes the last half of another's share, which leaves the owner where it is.
bool Team::steal(int64_t member, int64_t& batch) {
  const int64_t members = shares_[member].round.members;
  for (int64_t other = member; (other = other + 1 < members ? other + 1 : 0) != member;) {
    auto& left = shares_[other].left;
    for (Batches seen = left.load(std::memory_order_relaxed); seen.begin < seen.end;) {
      const uint32_t middle = (seen.begin + seen.end) / 2;
      if (left.compare_exchange_weak(seen, {seen.begin, middle}, std::memory_order_acquire,
                                     std::memory_order_relaxed)) {
        shares_[member].left.store({middle + 1, seen.end}, std::memory_order_release);
        batch = middle;
        return true;
      }
    }
  }
  return false;
}

void Team::work(int64_t member, int64_t first_batch) {
  const Round& round = shares_[member].round;
  Claims claims(round.count);
  claims.team_ = this, claims.batch_size_ = round.batch_size;
  claims.member_ = member, claims.batch_ = first_batch;
  round.worker(claims);
  finished_.fetch_add(claims.done_, std::memory_order_release);
}

}  // namespace jq
