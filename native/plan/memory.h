// Where the buffers of a plan lie in one run.
#pragma once

#include <cstdint>
#include <vector>

namespace jq {

// A buffer is at an offset in the arena, or is one of the call's. There, each group of examples has
// `size` bytes.
struct Home {
  int64_t external = -1, offset = 0, size = 0;
};

// The first and the last pass that need a buffer. One that only a chain holds has none.
struct Lifetime {
  int64_t first = -1, last = -1;
};

// Gives each buffer of the arena an offset that is free for its lifetime, and returns their end.
int64_t pack_arena(const std::vector<Lifetime>&, std::vector<Home>&);

// Every thread reads this, so it shares no cache line with what the caller writes on its stack.
struct alignas(128) Memory {
  const std::vector<Home>& homes;
  void* const* externals;
  uint8_t* arena;
  int64_t group;

  uint8_t* operator[](int64_t buffer) const {
    const Home home = homes[buffer];
    if (home.external < 0) return arena + home.offset;
    return static_cast<uint8_t*>(externals[home.external]) + group * home.size;
  }
};

}  // namespace jq
