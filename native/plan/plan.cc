#include "plan/plan.h"

#include <thread>

#include "plan/passes.h"

namespace jq {
namespace {

enum { kGeneralCount = Stage::kCopy + 1, kLinkCount, kPlanCount };

}  // namespace

// Borrows an arena from those that earlier runs have left, or makes one.
class Plan::Arena {
 public:
  explicit Arena(const Plan& plan) : plan_(plan) {
    {
      const std::lock_guard lock(plan.mutex_);
      auto& idle = plan.idle_arenas_;
      if (!idle.empty()) held_.splice(held_.end(), idle, idle.begin());
    }
    if (held_.empty()) held_.emplace_back(plan.arena_bytes_);
  }
  ~Arena() {
    const std::lock_guard lock(plan_.mutex_);
    plan_.idle_arenas_.splice(plan_.idle_arenas_.begin(), held_);
  }

  uint8_t* data() { return held_.front().data(); }

 private:
  const Plan& plan_;
  std::list<AlignedBytes> held_;
};

Plan::Plan(Graph graph, const Backend& backend)
    : backend_(backend), input_count_(graph.inputs.size()) {
  check(graph, backend);
  require(input_count_ > 0, "a plan has no input");
  group_size_ = graph.inputs[0].shape[0];
  for (const auto* values : {&graph.inputs, &graph.outputs}) {
    for (const Value& value : *values) {
      require(value.shape[0] == group_size_, "the inputs and outputs differ in their examples");
      externals_.emplace_back(value.type, value.bytes() / group_size_);
    }
  }
  make_tables(graph, backend);
  fold_clamps(graph);
  choose_stages(graph, backend);
  const Layout layout(graph, backend);
  std::vector<int> touches(layout.buffers.size());
  graph.for_each_use([&](const Value& value) { ++touches[layout.buffer_of(value)]; });
  for (const Step& step : graph.steps) ++touches[layout.buffer_of(step.result)];
  std::vector<bool> is_written(touches.size());
  for (const Step& step : graph.steps) {
    step.stage ? add_stage(step, layout, touches, is_written) : add_general(step, layout);
  }
  for (Pass& pass : passes_) {
    if (auto* chain = std::get_if<Chain>(&pass)) chain->finish(), cycles_ += chain->cycles();
  }
  place_buffers(layout);
  counts_[kPlanCount] = 1;
}

void Plan::add_stage(const Step& step, const Layout& layout, const std::vector<int>& touches,
                     std::vector<bool>& is_written) {
  std::vector<View> inputs;
  for (const Value& operand : step.operands) {
    if (operand.varies()) inputs.push_back(layout.view_of(operand));
  }
  step.stage->place(inputs, layout.view_of(step.result), step.table);
  ++counts_[step.stage->kind];
  const int64_t buffer = layout.buffer_of(step.result);
  const Chain::Link link = {step.stage, layout.buffers[buffer].frame(buffer), !is_written[buffer]};
  is_written[buffer] = true;
  if (Chain* chain = passes_.empty() ? nullptr : std::get_if<Chain>(&passes_.back())) {
    // Only the stage that writes it, and this one, may touch a buffer that is never whole.
    const View& handed = chain->links().back().frame.view;
    const auto is_handed = [&](const View& input) {
      return input.buffer == handed.buffer && input.pixel == handed.pixel;
    };
    if (touches[handed.buffer] == 2 && std::any_of(inputs.begin(), inputs.end(), is_handed) &&
        chain->gains_from(*step.stage)) {
      ++counts_[kLinkCount];
      return chain->append(link);
    }
  }
  passes_.emplace_back(Chain(link));
}

void Plan::add_general(Step step, const Layout& layout) {
  GeneralPass pass;
  for (Value& operand : step.operands) {
    if (!operand.varies()) {
      const auto copy = [&](uint8_t* to) { std::memcpy(to, operand.data, operand.bytes()); };
      constants_.push_back(arranged_constant(operand.digest, {}, operand.bytes(), copy));
      operand.data = const_cast<uint8_t*>(constants_.back()->data());
    }
    pass.constants.push_back(operand.data);
    pass.buffers.push_back(operand.varies() ? layout.buffer_of(operand) : -1);
  }
  pass.buffers.push_back(layout.buffer_of(step.result));
  const int64_t threads = std::max(1u, std::thread::hardware_concurrency());
  pass.run = step.with_call(backend_, threads, step.general->prepare);
  // Cheap elements take about half a cycle, and so do the 32 products of a vector instruction.
  constexpr double kCyclesPerElement = 0.5, kProductsPerElement = 32;
  const bool is_product = step.runs("product") || step.runs("wide_product");
  const int64_t depth = is_product ? step.with_call(backend_, 1, prepare_layer).depth : 0;
  cycles_ += kCyclesPerElement * std::max(step.result.size(), step.input().size() / 8) *
             (1 + depth / kProductsPerElement);
  ++counts_[kGeneralCount];
  passes_.emplace_back(std::move(pass));
}

void Plan::place_buffers(const Layout& layout) {
  std::vector<Lifetime> lifetimes(layout.buffers.size());
  int64_t overread = 0;
  for (size_t index = 0; index < passes_.size(); ++index) {
    const auto read = [&](int64_t buffer) { lifetimes[buffer].last = index; };
    const auto write = [&](int64_t buffer) {
      if (read(buffer); lifetimes[buffer].first < 0) lifetimes[buffer].first = index;
    };
    if (const auto* chain = std::get_if<Chain>(&passes_[index])) {
      for (const Chain::Link& link : chain->links()) {
        for (const View& input : link.stage->inputs) read(input.buffer);
        overread = std::max(overread, link.stage->overread());
      }
      write(chain->links().back().frame.view.buffer);
    } else {
      const auto& buffers = std::get<GeneralPass>(passes_[index]).buffers;
      for (const int64_t buffer : buffers) {
        if (buffer >= 0) read(buffer);
      }
      write(buffers.back());
    }
  }
  for (const Buffer& buffer : layout.buffers)
    homes_.push_back({buffer.external, 0, buffer.bytes()});
  arena_bytes_ = pack_arena(lifetimes, homes_) + overread;
}

void Plan::run_group(Executor& executor, const Memory& memory) const {
  for (const Pass& pass : passes_) {
    if (const auto* chain = std::get_if<Chain>(&pass)) {
      chain->run(executor, memory);
      continue;
    }
    const auto& [run, constants, buffers] = std::get<GeneralPass>(pass);
    const void* operands[kMaxOperands];
    for (size_t i = 0; i < constants.size(); ++i) {
      operands[i] = buffers[i] < 0 ? constants[i] : memory[buffers[i]];
    }
    void* const result = memory[buffers.back()];
    run(executor, operands, &result);
  }
}

// A last group that is short of examples runs on copies of its buffers, padded with zeros.
void Plan::run_examples(Executor& executor, const Memory& memory, int64_t examples) const {
  const int64_t first = memory.group * group_size_, count = examples - first;
  if (count >= group_size_) return run_group(executor, memory);
  std::list<AlignedBytes> copies;
  std::vector<void*> addresses;
  const auto given = [&](size_t i) {
    return static_cast<uint8_t*>(memory.externals[i]) + first * externals_[i].second;
  };
  for (size_t i = 0; i < externals_.size(); ++i) {
    addresses.push_back(copies.emplace_back(group_size_ * externals_[i].second).data());
    if (i < input_count_) std::memcpy(addresses[i], given(i), count * externals_[i].second);
  }
  run_group(executor, {homes_, addresses.data(), memory.arena, 0});
  for (size_t i = input_count_; i < externals_.size(); ++i) {
    std::memcpy(given(i), addresses[i], count * externals_[i].second);
  }
}

void Plan::run(Executor& executor, Tensors inputs, Tensors outputs) const {
  require(inputs.count == input_count_ && inputs.count + outputs.count == externals_.size(),
          "the number of buffers is wrong");
  const int64_t examples = inputs[0].bytes() / externals_[0].second;
  std::vector<void*> addresses(externals_.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    const Tensor& buffer = i < inputs.count ? inputs[i] : outputs[i - inputs.count];
    require(buffer.type == externals_[i].first && buffer.bytes() == examples * externals_[i].second,
            "a buffer does not match the plan");
    addresses[i] = buffer.data;
  }
  backend_.calls.fetch_add(1, std::memory_order_relaxed);
  for (size_t i = 0; i < std::size(counts_); ++i) {
    plan_counts[i].fetch_add(counts_[i], std::memory_order_relaxed);
  }

  const int64_t groups = divide_up(examples, group_size_);
  // A thread's share must take this long to repay waking it.
  constexpr double kMinCycles = 50000;
  executor.settle_on(std::min<double>(groups * cycles_ / kMinCycles, executor.threads()));
  // Threads take whole groups for as long as each gets one, and then share the layers of the rest.
  const int64_t threads = executor.threads(), apart = groups - groups % threads;
  std::atomic<bool> lacks_memory{false};
  executor.share(apart, threads, 0, [&](Claims& claims, uint8_t*) {
    std::optional<Arena> arena;
    Executor alone;
    claims.for_each([&](int64_t group) {
      try {
        if (!arena) arena.emplace(*this);
        run_examples(alone, {homes_, addresses.data(), arena->data(), group}, examples);
      } catch (const std::bad_alloc&) {
        lacks_memory = true;
      }
    });
  });
  if (lacks_memory) throw std::bad_alloc();
  for (int64_t group = apart; group < groups; ++group) {
    run_examples(executor, {homes_, addresses.data(), Arena(*this).data(), group}, examples);
  }
}

}  // namespace jq
