#include "plan/passes.h"
#include "plan/stages/depthwise.h"
#include "plan/stages/elementwise.h"
#include "plan/stages/product.h"

namespace jq {
namespace {

std::shared_ptr<Stage> fused_stage(const Step& step, const Backend& backend) {
  if (!step.input().varies() || step["weights"].varies()) return nullptr;
  const ProductPlan plan = step.with_call(backend, 1, prepare_layer);
  if (!plan.fused || !has_centred_weights(plan) || !FusedStage::has_room_for_margins(plan.windows))
    return nullptr;
  return plan.is_depthwise ? DepthwiseStage::make(step, plan) : ProductStage::make(step, plan);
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
