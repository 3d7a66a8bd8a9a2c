#include "runtime/reduction.h"

#include <functional>
#include <memory>
#include <numeric>
#include <vector>

#include "runtime/parallel_for.h"
#include "runtime/sizes.h"

namespace jq {
namespace {

constexpr int64_t kMinTaskSize = 1 << 16;
// Keeps the tasks' private copies of a total small beside the data.
constexpr int64_t kMinElementsPerCopy = 64;

// Every task's share of one total.
class Shares {
 public:
  Shares(Combine how, const BroadcastView& total, int64_t size, int64_t task_size) : how_(how) {
    int64_t stored = 0;
    for (int64_t begin = 0; begin < size; begin += task_size) {
      const auto offsets = total.enclosing_offsets({begin, std::min(size, begin + task_size)});
      parts_.push_back({offsets.begin, offsets.end, stored});
      stored += offsets.end - offsets.begin;
    }
    values_.reset(new double[stored]);
  }

  Share start(int64_t task) {
    const Part& part = parts_[task];
    std::fill_n(&values_[part.stored_at], part.end - part.begin, 0.0);
    return {how_, part.begin, &values_[part.stored_at]};
  }

  // Joins the shares, in the order of the tasks.
  void finish(int64_t begin, int64_t end, float* total) const {
    constexpr int64_t kBlock = 512;
    for (; begin < end; begin += kBlock) {
      const int64_t stop = std::min(end, begin + kBlock);
      double joined[kBlock];
      std::fill_n(joined, stop - begin, 0.0);
      auto part = std::partition_point(parts_.begin(), parts_.end(),
                                       [&](const Part& part) { return part.end <= begin; });
      for (; part != parts_.end() && part->begin < stop; ++part) {
        for (int64_t i = std::max(begin, part->begin); i < std::min(stop, part->end); ++i) {
          joined[i - begin] =
              combine(how_, joined[i - begin], values_[part->stored_at + i - part->begin]);
        }
      }
      std::copy_n(joined, stop - begin, total + begin);
    }
  }

 private:
  struct Part {
    int64_t begin, end, stored_at;
  };
  Combine how_;
  std::vector<Part> parts_;
  std::unique_ptr<double[]> values_;
};

float* floats(const ffi::AnyBuffer& buffer) { return static_cast<float*>(buffer.untyped_data()); }

}  // namespace

void run_reduction(ffi::ThreadPool& pool, const ElementwiseKernel* kernel, Combine how, Shape shape,
                   Buffers inputs, Buffers parameters, CodeRange range,
                   const ffi::AnyBuffer* output, Buffers totals) {
  require_walkable(kernel, shape, {inputs, parameters, totals});
  const int64_t size = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  if (size == 0) {
    for (const auto& total : totals) std::fill_n(floats(total), total.element_count(), 0.0f);
    return;
  }
  if (output) advise_huge_pages(*output);

  const BroadcastView views[] = {{totals.begin()[0], shape}, {totals.begin()[1], shape}};
  int64_t task_size = kMinTaskSize;
  for (const auto& view : views) {
    task_size = std::max(task_size, view.enclosing_offsets({0, 1}).end * kMinElementsPerCopy);
  }
  Shares shares[] = {{how, views[0], size, task_size}, {how, views[1], size, task_size}};

  const Plan plan(*kernel, shape, inputs, parameters, range, output, totals);
  const int64_t tasks = divide_up(size, task_size);
  parallel_for(pool, tasks, [&](int64_t index) {
    // Backwards, since the pass before this one left the end in the cache, and the next wants the
    // start.
    const int64_t task = tasks - 1 - index;
    const Share own[] = {shares[0].start(task), shares[1].start(task)};
    walk(plan, task * task_size, std::min(size, (task + 1) * task_size), own);
  });
  for (int i = 0; i < 2; ++i) {
    const auto& total = totals.begin()[i];
    parallel_for_ranges(pool, total.element_count(), [&](int64_t begin, int64_t end) {
      shares[i].finish(begin, end, floats(total));
    });
  }
}

}  // namespace jq
