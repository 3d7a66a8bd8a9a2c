// A stretch of a model, prepared once: its weights in the layout of this processor's kernels, its
// tables and multipliers, and a place in one arena for each tensor.
#pragma once

#include <list>
#include <mutex>
#include <variant>

#include "plan/chain.h"
#include "plan/constants.h"
#include "plan/layout.h"

namespace jq {

// What runs of plans have done, so that a test can prove it. The first are in the order of
// Stage::Kind. A link is a result that a chain never stores whole.
constexpr const char* kPlanCountNames[] = {"product", "depthwise", "binary", "table",
                                           "copy",    "general",   "link",   "plan"};
inline std::atomic<int64_t> plan_counts[std::size(kPlanCountNames)];

class Plan {
 public:
  // It keeps nothing of the graph's.
  Plan(Graph, const Backend&);

  // The first axis of the graph's tensors is a group of examples. The buffers hold any number of
  // examples. Any number of threads may call this at once.
  void run(Executor&, Tensors inputs, Tensors outputs) const;

 private:
  struct GeneralPass {
    Run run;
    std::vector<const void*> constants;  // null for an operand that varies
    std::vector<int64_t> buffers;        // of the operands, and then of the result
  };
  using Pass = std::variant<Chain, GeneralPass>;
  class Arena;

  void add_stage(const Step&, const Layout&, const std::vector<int>& touches,
                 std::vector<bool>& is_written);
  void add_general(Step, const Layout&);
  void place_buffers(const Layout&);
  void run_group(Executor&, const Memory&) const;
  void run_examples(Executor&, const Memory&, int64_t examples) const;

  const Backend& backend_;
  std::vector<Pass> passes_;
  std::vector<SharedBytes> constants_;
  std::vector<Home> homes_;
  std::vector<std::pair<Type, int64_t>> externals_;  // with the bytes of one example
  size_t input_count_;
  int64_t group_size_ = 1, arena_bytes_ = 0;
  double cycles_ = 0;
  int64_t counts_[std::size(kPlanCountNames)] = {};

  mutable std::mutex mutex_;
  mutable std::list<AlignedBytes> idle_arenas_;
};

}  // namespace jq
