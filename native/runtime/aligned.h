// Memory that starts on a cache line.
#pragma once

#include <vector>

#include "runtime/tensor.h"

namespace jq {

constexpr int64_t kCacheLine = 64;

// It starts as zeros.
class AlignedBytes {
 public:
  explicit AlignedBytes(int64_t size = 0) : lines_(size / kCacheLine + 1) {}

  int64_t size() const { return lines_.size() * kCacheLine; }
  uint8_t* data() { return reinterpret_cast<uint8_t*>(lines_.data()); }
  const uint8_t* data() const { return reinterpret_cast<const uint8_t*>(lines_.data()); }

 private:
  struct alignas(kCacheLine) Line {
    uint8_t bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

}  // namespace jq
