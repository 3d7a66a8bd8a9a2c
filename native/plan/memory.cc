#include "plan/memory.h"

#include <map>

#include "runtime/aligned.h"

namespace jq {
namespace {

// Buffers by the pass that first writes them.
using Order = std::multimap<int64_t, size_t>;

// Each buffer takes the lowest gap that holds it.
int64_t pack_tightly(const Order& order, const std::vector<Lifetime>& lifetimes,
                     std::vector<Home>& homes) {
  std::map<int64_t, size_t> by_offset;
  int64_t end = 0;
  for (const auto& [pass, buffer] : order) {
    int64_t offset = 0;
    for (auto other = by_offset.begin(); other != by_offset.end();) {
      if (lifetimes[other->second].last < pass) {
        other = by_offset.erase(other);
      } else if (offset + homes[buffer].size > other->first) {
        offset = round_up(other->first + homes[other->second].size, kCacheLine), ++other;
      } else {
        break;
      }
    }
    by_offset[homes[buffer].offset = offset] = buffer;
    end = std::max(end, offset + homes[buffer].size);
  }
  return end;
}

// A buffer takes over only from one of its size. Threads cut the two alike, so the cache lines stay
// with the same cores.
int64_t pack_by_size(const Order& order, const std::vector<Lifetime>& lifetimes,
                     std::vector<Home>& homes) {
  std::map<int64_t, std::vector<size_t>> holders;
  int64_t end = 0;
  for (const auto& entry : order) {
    Home& home = homes[entry.second];
    auto& alike = holders[home.size];
    const auto free = std::find_if(alike.begin(), alike.end(), [&](size_t other) {
      return lifetimes[other].last < entry.first;
    });
    if (free == alike.end()) {
      home.offset = end, end += round_up(home.size, kCacheLine);
      alike.push_back(entry.second);
    } else {
      home.offset = homes[*free].offset, *free = entry.second;
    }
  }
  return end;
}

}  // namespace

int64_t pack_arena(const std::vector<Lifetime>& lifetimes, std::vector<Home>& homes) {
  constexpr int64_t kCachedBytes = 2 << 20;  // A larger arena leaves the cores' caches anyway.
  Order order;
  for (size_t i = 0; i < homes.size(); ++i) {
    if (homes[i].external < 0 && lifetimes[i].first >= 0) order.emplace(lifetimes[i].first, i);
  }
  const int64_t end = pack_by_size(order, lifetimes, homes);
  return end <= kCachedBytes ? end : pack_tightly(order, lifetimes, homes);
}

}  // namespace jq
