// The plan that every elementwise operator prepares.
#pragma once

#include <numeric>

#include "runtime/executor.h"
#include "runtime/walk.h"

namespace jq {

class ElementwisePlan {
 public:
  // With a `look_up` kernel, a plan from bytes to bytes with one parameter set makes a table.
  ElementwisePlan(const ElementwiseKernel* kernel, Specs inputs, Tensors parameters, Spec result,
                  CodeRange range, decltype(Kernels::look_up) look_up = nullptr)
      : walk_(kernel, result, inputs, parameters, range) {
    constexpr int64_t kMinTableUse = 2048;  // From this size on, a table repays its making.
    if (!look_up || walk_.size < kMinTableUse || !walk_.is_uniform || !walk_.inputs_are_dense ||
        inputs.begin()->item_size() != 1 || result.item_size() != 1) {
      return;
    }
    uint8_t codes[kByteValues];
    std::iota(codes, codes + kByteValues, 0);
    walk_.run(0, kByteValues, {{codes}, table_});
    look_up_ = look_up;
  }

  void run(Executor& executor, const WalkData& data) const {
    parallel_for_ranges(executor, walk_.size,
                        [&](int64_t begin, int64_t end) { run_range(begin, end, data); });
  }
  void run_range(int64_t begin, int64_t end, const WalkData& data) const {
    if (!look_up_) return walk_.run(begin, end, data);
    look_up_(table_, static_cast<const uint8_t*>(data.inputs[0]) + begin,
             static_cast<uint8_t*>(data.output) + begin, end - begin);
  }

 private:
  Walk walk_;
  decltype(Kernels::look_up) look_up_ = nullptr;
  uint8_t table_[kByteValues];
};

}  // namespace jq
