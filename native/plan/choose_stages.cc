#include "plan/passes.h"
#include "plan/stages/depthwise.h"
#include "plan/stages/elementwise.h"
#include "plan/stages/product.h"

namespace jq {
namespace {

// Fused kernels take packed weights with no zero point, and one scale on each side of them.
std::shared_ptr<Stage> fused_stage(const Step& step, const Backend& backend) {
  const auto is_per_column = [&](const char* name) {
    return step[name].size() == step[name].channels();
  };
  const auto is_single = [&](const char* name) { return step[name].size() == 1; };
  const Value &weights = step["weights"], &zero_point = step["weight_zero_point"];
  const auto* zero_points = static_cast<const int32_t*>(zero_point.data);
  const bool fits =
      step.result.item_size() == 1 && step.input().varies() && !weights.varies() &&
      weights.type == Type::kInt8 && is_per_column("weight_scale") && is_per_column("bias") &&
      is_single("input_scale") && is_single("input_zero_point") && is_single("scale") &&
      is_single("zero_point") &&
      std::count(zero_points, zero_points + zero_point.size(), 0) == zero_point.size();
  if (!fits) return nullptr;
  const ProductPlan plan = step.with_call(backend, 1, prepare_layer);
  if (plan.batches > 1 || !FusedStage::has_room_for_margins(plan.windows)) return nullptr;
  if (plan.is_depthwise && step.options.rounding == Rounding::kFloat64) return nullptr;
  return plan.is_depthwise ? DepthwiseStage::make(step, plan, backend.fused)
                           : ProductStage::make(step, plan, backend.fused);
}

}  // namespace

void choose_stages(Graph& graph, const Backend& backend) {
  const std::vector<int> uses = graph.count_uses();
  std::vector<int64_t> place_of(graph.tensors, -1);
  std::vector<Step> kept;
  for (Step& step : graph.steps) {
    if (step.op == Op::kMap) {
      // A depthwise kernel has no registers left for a table, which then follows it in a chain.
      const int64_t place = uses[step.input().tensor] == 1 ? place_of[step.input().tensor] : -1;
      if (place >= 0 && kept[place].stage && !kept[place].table &&
          kept[place].stage->kind != Stage::kDepthwise) {
        kept[place].table = step.table, kept[place].result = kept[place].result.in(step.result);
        continue;
      }
      step.stage = std::make_shared<ElementwiseStage>(step, backend);
    } else if (step.runs("product")) {
      step.stage = fused_stage(step, backend);
    } else if (step.runs("binary") && step.input().varies() && is_uniform_on_bytes(step)) {
      step.stage = std::make_shared<ElementwiseStage>(step, backend);
    }
    place_of[step.result.tensor] = kept.size();
    kept.push_back(std::move(step));
  }
  graph.steps = std::move(kept);
}

}  // namespace jq
