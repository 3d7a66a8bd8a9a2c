// Working memory that each thread keeps between calls, since fresh pages cost more than a small
// layer takes.
#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/sizes.h"

namespace jq {

inline uint8_t* thread_memory(int64_t size) {
  struct alignas(64) CacheLine {
    uint8_t bytes[64];
  };
  thread_local std::vector<CacheLine> lines;
  if (const size_t count = size / 64 + 1; lines.size() < count) lines.assign(count, {});
  return lines.front().bytes;
}

// Aligned pieces of the given sizes, in bytes. They last until this thread asks again.
template <class... Sizes>
std::array<uint8_t*, sizeof...(Sizes)> scratch(Sizes... sizes) {
  uint8_t* next = thread_memory((round_up(sizes, 64) + ...));
  return {std::exchange(next, next + round_up(sizes, 64))...};
}

}  // namespace jq
