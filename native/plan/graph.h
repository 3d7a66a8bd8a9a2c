// What a plan is made from: steps on numbered tensors. It borrows the call's attributes, and the
// bytes of the constants.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "operators/registry.h"

namespace jq {

enum class Op {
  kOperator,       // of the registry
  kSliceChannels,  // of bytes, along the last axis, from `options.numbers[0]` on
  kJoinChannels,   // of bytes, along the last axis
  kMap,            // a copy, through `table` if there is one. Only the passes make it.
};

// A constant, or a tensor in some shape: a reshape is no step.
struct Value : Tensor {
  int64_t tensor;                // negative for a constant
  std::string_view digest = {};  // of a constant's bytes

  bool varies() const { return tensor >= 0; }
  int64_t channels() const { return shape.back(); }
  int64_t pixels() const { return size() / channels(); }
  // The same shape of another tensor.
  Value in(const Value& other) const { return {{{other.type, shape}, nullptr}, other.tensor}; }
};

// The entries for each byte's bits as an unsigned number.
using ByteMap = std::array<uint8_t, kByteValues>;

constexpr size_t kMaxOperands = 256;

class Stage;

struct Step {
  Op op;
  std::vector<Value> operands;
  Value result;
  const Operator* general = nullptr;
  Options options = {};

  std::optional<ByteMap> table = {};  // If there is one, the result's bytes go through it.
  std::shared_ptr<Stage> stage = {};  // Without one, the general operator runs.

  bool runs(std::string_view name) const { return op == Op::kOperator && general->name == name; }
  const Value& input() const { return operands.front(); }
  const Value& operator[](std::string_view name) const { return operands[general->index_of(name)]; }
  // Gives what `use` makes of the call of its operator.
  template <class Use>
  auto with_call(const Backend& backend, int64_t threads, Use use) const {
    const std::vector<Tensor> given(operands.begin(), operands.end());
    return use(
        Call{*general, {given.data(), given.size()}, {&result, 1}, options, backend, threads});
  }
};

// The inputs are the first tensors, and each step makes the next.
struct Graph {
  std::vector<Value> inputs, outputs;
  std::vector<Step> steps;
  int64_t tensors = 0;

  Value new_tensor(Spec spec) { return {{spec, nullptr}, tensors++}; }

  // Calls visit(value) for each operand and output that is no constant.
  template <class Visit>
  void for_each_use(Visit visit) {
    for (Step& step : steps) {
      for (Value& operand : step.operands) {
        if (operand.varies()) visit(operand);
      }
    }
    for (Value& output : outputs) visit(output);
  }
  std::vector<int> count_uses() {
    std::vector<int> uses(tensors);
    for_each_use([&](const Value& value) { ++uses[value.tensor]; });
    return uses;
  }
  // The step that makes each tensor, or null. Adding or removing a step makes them stale.
  std::vector<Step*> makers() {
    std::vector<Step*> found(tensors);
    for (Step& step : steps) found[step.result.tensor] = &step;
    return found;
  }
};

}  // namespace jq
