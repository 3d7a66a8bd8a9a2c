// The plan of a kernel that gathers two totals, in an order that no number of threads changes.
#pragma once

#include <vector>

#include "runtime/executor.h"
#include "runtime/walk.h"

namespace jq {

class ReductionPlan {
 public:
  // Each element of the float32 `totals` gathers the part of `whole` that it broadcasts to.
  ReductionPlan(const ElementwiseKernel* kernel, Combine how, Spec whole, Specs inputs,
                Tensors parameters, CodeRange range, Specs totals)
      : walk(kernel, whole, inputs, parameters, range, totals), how_(how) {
    // This keeps the tasks' private copies of a total small beside the data.
    constexpr int64_t kMinElementsPerCopy = 64;
    const Broadcast views[] = {{totals.begin()[0], whole.shape}, {totals.begin()[1], whole.shape}};
    for (int i = 0; i < 2; ++i) {
      require_type(totals.begin()[i], kFloat, "a result");
      total_sizes_[i] = totals.begin()[i].size();
      const int64_t copied = walk.size > 0 ? views[i].enclosing_offsets({0, 1}).end : 0;
      task_size_ = std::max(task_size_, copied * kMinElementsPerCopy);
    }
    for (int i = 0; i < 2; ++i) {
      for (int64_t at = 0; at < walk.size; at += task_size_) {
        const auto [begin, end] =
            views[i].enclosing_offsets({at, std::min(walk.size, at + task_size_)});
        parts_[i].push_back({begin, end, workspace_size});
        workspace_size += end - begin;
      }
    }
  }

  // The workspace has `workspace_size` doubles. It grows with the totals, so no thread keeps it.
  void run(Executor& executor, WalkData data, void* first_total, void* second_total,
           double* workspace) const {
    const int64_t tasks = parts_[0].size();
    executor.run(tasks, [&](int64_t index) {
      // Tasks run backwards: the last pass left the end in the cache, and the next wants the start.
      const int64_t task = tasks - 1 - index;
      const auto start = [&](Part part) {
        std::fill_n(workspace + part.stored_at, part.end - part.begin, 0.0);
        return PartialTotal{how_, part.begin, workspace + part.stored_at};
      };
      const PartialTotal shares[] = {start(parts_[0][task]), start(parts_[1][task])};
      walk.run(task * task_size_, std::min(walk.size, (task + 1) * task_size_),
               {{data.inputs[0], data.inputs[1]}, data.output, shares});
    });
    for (int i = 0; i < 2; ++i) {
      parallel_for_ranges(executor, total_sizes_[i], [&](int64_t begin, int64_t end) {
        join(parts_[i], workspace, begin, end, static_cast<float*>(i ? second_total : first_total));
      });
    }
  }

  const Walk walk;
  int64_t workspace_size = 0;

 private:
  // One task's share of a total, and its place in the workspace.
  struct Part {
    int64_t begin, end, stored_at;
  };
  // Joins the shares in the order of their tasks.
  void join(const std::vector<Part>& parts, const double* workspace, int64_t begin, int64_t end,
            float* total) const {
    for (; begin < end; begin += kTableSize) {
      const int64_t stop = std::min(end, begin + kTableSize);
      double joined[kTableSize];
      std::fill_n(joined, stop - begin, 0.0);
      auto part = std::partition_point(parts.begin(), parts.end(),
                                       [&](const Part& part) { return part.end <= begin; });
      for (; part != parts.end() && part->begin < stop; ++part) {
        for (int64_t i = std::max(begin, part->begin); i < std::min(stop, part->end); ++i) {
          joined[i - begin] =
              combine(how_, joined[i - begin], workspace[part->stored_at + i - part->begin]);
        }
      }
      std::copy_n(joined, stop - begin, total + begin);
    }
  }

  Combine how_;
  int64_t task_size_ = kMinRangeSize, total_sizes_[2];
  std::vector<Part> parts_[2];
};

}  // namespace jq
