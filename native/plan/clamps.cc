// A table that only clamps narrows the range of the step before it, where it costs nothing.
#include "plan/passes.h"

namespace jq {

void fold_clamps(Graph& graph) {
  const std::vector<int> uses = graph.count_uses();
  const std::vector<Step*> makers = graph.makers();
  std::vector<Step> kept;
  std::vector<bool> is_folded(graph.steps.size());
  for (size_t index = 0; index < graph.steps.size(); ++index) {
    const Step& step = graph.steps[index];
    if (step.op != Op::kMap || !step.table || uses[step.input().tensor] > 1) continue;
    Step* maker = makers[step.input().tensor];
    if (!maker || !(maker->runs("product") || maker->runs("binary")) ||
        maker->result.type != step.result.type || maker->result.tensor != step.input().tensor) {
      continue;
    }
    const auto entry = [&](int32_t code) -> int32_t {
      const uint8_t byte = (*step.table)[static_cast<uint8_t>(code)];
      return step.result.type == Type::kInt8 ? static_cast<int8_t>(byte) : byte;
    };
    const CodeRange whole = maker->options.range, range = {entry(whole.min), entry(whole.max)};
    // The step clamps its zero point to the range too, so that must lie within it.
    const Value& zero_point = (*maker)["zero_point"];
    const float zero = *static_cast<const float*>(zero_point.data);
    bool clamps = zero_point.size() == 1 && whole.min <= range.min && range.min <= zero &&
                  zero <= range.max && range.max <= whole.max;
    for (int32_t code = whole.min; clamps && code <= whole.max; ++code) {
      clamps = entry(code) == std::clamp(code, range.min, range.max);
    }
    if (!clamps) continue;
    maker->options.range = range, maker->result = maker->result.in(step.result);
    is_folded[index] = true;
  }
  for (size_t index = 0; index < graph.steps.size(); ++index) {
    if (!is_folded[index]) kept.push_back(std::move(graph.steps[index]));
  }
  graph.steps = std::move(kept);
}

}  // namespace jq
