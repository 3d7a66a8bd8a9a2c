#include "plan/passes.h"

namespace jq {
namespace {

void check_operator(const Call& call, const Step& step) {
  require(call.op.uses & Operator::kStep, "an operator is no step of a plan");
  call.op.check(call.operands, call.results);
  for (size_t i = 0; i < call.op.operands.size(); ++i) {
    require(call.op.operands[i].is_data || !step.operands[i].varies(),
            "a parameter is no constant");
  }
  call.op.prepare(call);
}

// Gives the channels of all operands together.
int64_t checked_channels(const Step& step) {
  const Shape shape = step.result.shape;
  is_signed_byte(step.result);
  int64_t channels = 0;
  for (const Value& operand : step.operands) {
    require(operand.varies() && operand.type == step.result.type &&
                operand.shape.first(operand.shape.count - 1) == shape.first(shape.count - 1),
            "a slice or a join does not match its operands");
    channels += operand.channels();
  }
  return channels;
}

}  // namespace

void check(const Graph& graph, const Backend& backend) {
  std::vector<Spec> made;
  const auto check_made = [&](const Value& value) {
    require(value.tensor == static_cast<int64_t>(made.size()), "a tensor is out of order");
    made.push_back(value);
  };
  const auto check_use = [&](const Value& value) {
    require(static_cast<size_t>(value.tensor) < made.size() &&
                made[value.tensor].type == value.type && made[value.tensor].size() == value.size(),
            "a tensor is not what was made");
  };
  for (const Value& input : graph.inputs) check_made(input);
  for (const Step& step : graph.steps) {
    for (const Value& operand : step.operands) {
      if (operand.varies()) check_use(operand);
    }
    check_made(step.result);
    if (step.op == Op::kJoinChannels) {
      require(checked_channels(step) == step.result.channels(), "a join has the wrong channels");
    } else if (step.op == Op::kSliceChannels) {
      const Shape numbers = step.options.numbers;
      require(step.operands.size() == 1 && numbers.count == 1 && numbers[0] >= 0 &&
                  numbers[0] <= checked_channels(step) - step.result.channels(),
              "a slice is out of range");
    } else {
      step.with_call(backend, 1, [&](const Call& call) { check_operator(call, step); });
    }
  }
  for (const Value& output : graph.outputs) check_use(output);
}

}  // namespace jq
