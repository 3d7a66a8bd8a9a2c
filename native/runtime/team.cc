#include "runtime/team.h"

#include <thread>

#include "runtime/aligned.h"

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

bool Round::serve(Claims& claims) const {
  uint8_t* scratch = thread_scratch(scratch_bytes);
  scratch ? worker(claims, scratch) : claims.for_each([](int64_t) {});
  return scratch;
}

bool Team::lead(const Round& round) {
  const int64_t batches = divide_up(round.count, round.batch_size());
  const auto start = [&](int64_t member) {
    return static_cast<uint32_t>((batches * member + round.members - 1) / round.members);
  };
  for (int64_t member = round.members - 1; member >= 0; --member) {
    shares_[member].round = round;
    // The leader keeps its first batch, so that it always has a claim to start from.
    shares_[member].left.store({start(member) + (member == 0), start(member + 1)},
                               std::memory_order_release);
  }
  awaited_ += batches - work(shares_[0], {0, 1}, true);
  const auto is_done = [&] { return helped_.load(std::memory_order_acquire) == awaited_; };
  for (int64_t other = 1; other < round.members && !is_done();) {
    const Batches taken = claim_last_half(shares_[other]);
    taken.size() > 0 ? awaited_ -= work(shares_[other], taken, false) : ++other;
  }
  wait_until(is_done);
  return !has_skipped_.load(std::memory_order_relaxed);
}

void Team::help() {
  const int64_t member = joined_.fetch_add(1, std::memory_order_relaxed);
  Share& own = shares_[member];
  for (Batches taken = {0, 0};;) {
    wait_until([&] {
      return (taken = claim_first(own)).size() > 0 || is_dismissed_.load(std::memory_order_relaxed);
    });
    if (taken.size() == 0) return;
    const int64_t members = own.round.members;
    // It reports before it looks at the others, since the leader may be waiting for it alone.
    helped_.fetch_add(work(own, taken, true), std::memory_order_release);
    // A new round may begin meanwhile, and then its own share comes first.
    for (int64_t i = 1; i < members && own.left.load(std::memory_order_relaxed).size() == 0;) {
      Share& other = shares_[(member + i) % members];
      taken = claim_last_half(other);
      taken.size() > 0 ? helped_.fetch_add(work(other, taken, false), std::memory_order_release)
                       : ++i;
    }
  }
}

Team::Batches Team::claim_first(Share& share) {
  Batches seen = share.left.load(std::memory_order_relaxed);
  while (seen.size() > 0) {
    if (share.left.compare_exchange_weak(seen, {seen.begin + 1, seen.end},
                                         std::memory_order_acquire, std::memory_order_relaxed)) {
      return {seen.begin, seen.begin + 1};
    }
  }
  return seen;
}

Team::Batches Team::claim_last_half(Share& share) {
  Batches seen = share.left.load(std::memory_order_relaxed);
  while (seen.size() > 0) {
    const uint32_t middle = (seen.begin + seen.end) / 2;
    if (share.left.compare_exchange_weak(seen, {seen.begin, middle}, std::memory_order_acquire,
                                         std::memory_order_relaxed)) {
      return {middle, seen.end};
    }
  }
  return seen;
}

int64_t Team::work(Share& share, Batches taken, bool is_own) {
  const Round round = share.round;  // a copy, since others write to the share's cache line
  Claims claims(round.count);
  claims.own_ = is_own ? &share : nullptr, claims.batches_ = taken;
  claims.batch_size_ = round.batch_size();
  if (!round.serve(claims)) has_skipped_.store(true, std::memory_order_relaxed);
  return claims.done_;
}

}  // namespace jq
