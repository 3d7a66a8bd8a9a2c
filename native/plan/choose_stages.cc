#include "plan/general.h"
#include "plan/passes.h"
#include "plan/stages/depthwise.h"
#include "plan/stages/elementwise.h"
#include "plan/stages/product.h"

namespace jq {
namespace {

// Fused kernels take packed weights with no zero point, and one scale on each side of them.
std::shared_ptr<Stage> fused_stage(const Step& step, const Backend& backend) {
  const auto& in = step.operands;
  const auto is_per_column = [](const Value& value) { return value.size() == value.channels(); };
  const auto* zero_points = static_cast<const int32_t*>(in[5].data);
  const bool fits = step.result.item_size() == 1 && in[0].varies() && !in[3].varies() &&
                    in[3].type == Type::kInt8 && is_per_column(in[4]) && is_per_column(in[6]) &&
                    in[1].size() * in[2].size() == 1 && in[7].size() * in[8].size() == 1 &&
                    std::count(zero_points, zero_points + in[5].size(), 0) == in[5].size();
  if (!fits) return nullptr;
  const ProductPlan plan = prepare_product(step, backend, 1);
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
    const auto& in = step.operands;
    if (step.op == Op::kMap) {
      // A depthwise kernel has no registers left for a table, which then follows it in a chain.
      const int64_t place = uses[in[0].tensor] == 1 ? place_of[in[0].tensor] : -1;
      if (place >= 0 && kept[place].stage && !kept[place].table &&
          kept[place].stage->kind != Stage::kDepthwise) {
        kept[place].table = step.table, kept[place].result = kept[place].result.in(step.result);
        continue;
      }
      step.stage = std::make_shared<ElementwiseStage>(step, backend);
    } else if (step.op == Op::kProduct) {
      step.stage = fused_stage(step, backend);
    } else if (step.op == Op::kBinary && in[0].varies() && is_uniform_on_bytes(step)) {
      step.stage = std::make_shared<ElementwiseStage>(step, backend);
    }
    place_of[step.result.tensor] = kept.size();
    kept.push_back(std::move(step));
  }
  graph.steps = std::move(kept);
}

}  // namespace jq
