// The choice of instruction set, made each time a call runs.
#pragma once

#include <atomic>
#include <deque>
#include <string_view>

#include "kernels/api.h"

namespace jq {

struct Backend {
  const Kernels& kernels;
  std::atomic<int64_t> calls{0};  // lets a test prove that these kernels ran

  explicit Backend(const Kernels& kernels) : kernels(kernels) {}
};

// Those that this processor can run, best first.
std::deque<Backend>& usable_backends();

// Finds a back end by name, or the best one for "auto", and counts a call to it.
const Kernels& dispatch(std::string_view name);

}  // namespace jq
