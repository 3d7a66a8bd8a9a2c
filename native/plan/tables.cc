// Finds the steps that are functions of one tensor of bytes, by running them on every byte.
#include <numeric>

#include "plan/passes.h"

namespace jq {
namespace {

// A tensor as a table of an earlier one.
struct Source {
  Value value;
  ByteMap table;
};

// Lists the tensors that this one is a table of, itself first.
std::vector<Source> sources_of(const Value& value, const std::vector<Step*>& makers) {
  constexpr size_t kMaxSources = 16;  // This keeps a long chain from taking quadratic time.
  std::vector<Source> found = {{value, identity_table()}};
  for (const Step* step; found.size() < kMaxSources && (step = makers[found.back().value.tensor]) &&
                         step->op == Op::kMap;) {
    found.push_back({step->input(), composed(*step->table, found.back().table)});
  }
  return found;
}

// Makes the step a table of `source`. The codes are those of its inputs, for each of its bytes.
void tabulate(Step& step, const Value& source, const ByteMap& first, const ByteMap& second,
              const Backend& backend) {
  constexpr int64_t kAll = kByteValues, kOne = 1;
  Step trial = step;
  std::vector<const void*> addresses;
  for (Value& operand : trial.operands) {
    operand.shape = {operand.varies() || operand.size() > 1 ? &kAll : &kOne, 1};
    addresses.push_back(!operand.varies() ? operand.data
                                          : (addresses.empty() ? first : second).data());
  }
  trial.result.shape = {&kAll, 1};
  Executor alone;
  void* const table = step.table.emplace().data();
  trial.with_call(backend, 1, trial.general->prepare)(alone, addresses.data(), &table);
  step.op = Op::kMap, step.operands = {step.result.in(source)};
}

void tabulate_if_possible(Step& step, const std::vector<Step*>& makers, const Backend& backend) {
  const bool is_elementwise =
      step.runs("requantize") || step.runs("look_up") || step.runs("binary");
  if (!is_elementwise || !is_uniform_on_bytes(step)) return;
  std::vector<Value> inputs;
  std::copy_if(step.operands.begin(), step.operands.end(), std::back_inserter(inputs),
               [](const Value& operand) { return operand.varies(); });
  if (inputs.size() == 1) {
    return tabulate(step, inputs[0], identity_table(), identity_table(), backend);
  }
  if (inputs.empty()) return;
  const auto seconds = sources_of(inputs[1], makers);
  for (const Source& first : sources_of(inputs[0], makers)) {
    for (const Source& second : seconds) {
      if (first.value.tensor != second.value.tensor) continue;
      return tabulate(step, first.value, first.table, second.table, backend);
    }
  }
}

void drop_unused(Graph& graph) {
  std::vector<int> uses = graph.count_uses();
  for (auto step = graph.steps.rbegin(); step != graph.steps.rend(); ++step) {
    if (uses[step->result.tensor] > 0) continue;
    for (const Value& operand : step->operands) {
      if (operand.varies()) --uses[operand.tensor];
    }
  }
  const auto is_unused = [&](const Step& step) { return uses[step.result.tensor] == 0; };
  graph.steps.erase(std::remove_if(graph.steps.begin(), graph.steps.end(), is_unused),
                    graph.steps.end());
}

}  // namespace

ByteMap identity_table() {
  ByteMap table;
  std::iota(table.begin(), table.end(), 0);
  return table;
}

ByteMap composed(ByteMap first, const ByteMap& second) {
  for (uint8_t& entry : first) entry = second[entry];
  return first;
}

bool is_uniform_on_bytes(const Step& step) {
  const int64_t constant_size = step.runs("look_up") ? kByteValues : 1;
  return step.result.item_size() == 1 &&
         std::all_of(step.operands.begin(), step.operands.end(), [&](const Value& operand) {
           return operand.varies() ? operand.item_size() == 1 && operand.shape == step.result.shape
                                   : operand.size() == constant_size;
         });
}

void make_tables(Graph& graph, const Backend& backend) {
  std::vector<Step*> makers = graph.makers();
  for (Step& step : graph.steps) tabulate_if_possible(step, makers, backend);

  const ByteMap identity = identity_table();
  graph.for_each_use([&](Value& value) {
    const Step* maker = makers[value.tensor];
    if (maker && maker->table == identity && maker->input().type == value.type) {
      value = value.in(maker->input());
    }
  });
  drop_unused(graph);

  // A table that has other users stays, since the step before it can then take it over.
  const std::vector<int> uses = graph.count_uses();
  makers = graph.makers();
  for (Step& step : graph.steps) {
    if (step.op != Op::kMap || uses[step.input().tensor] > 1) continue;
    if (const Step* maker = makers[step.input().tensor]; maker && maker->op == Op::kMap) {
      step.table = composed(*maker->table, *step.table);
      step.operands = {step.result.in(maker->input())};
    }
  }
  drop_unused(graph);
}

}  // namespace jq
