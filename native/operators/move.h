// Moves elements: slices, transposes, broadcasts, joins and pads are all copies of boxes.
//
// Each operand gives one box, in their order, and a later box may cover an earlier one. Its numbers
// are its first element's offset in the operand, that in the result, its size along each of the
// result's axes, and the operand's stride along each. All count elements.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/fused/api.h"
#include "runtime/executor.h"

namespace jq {

class MovePlan {
 public:
  MovePlan(const FusedKernels& kernels, Tensors operands, Spec result, Shape numbers)
      : kernels_(kernels) {
    const size_t rank = result.shape.count, each = 2 + 2 * rank;
    require(numbers.count == operands.count * each, "a move has the wrong count of numbers");
    for (const Tensor& operand : operands) {
      require_type(operand, result.type, "an operand");
      boxes_.push_back(make_box(operand, result, numbers.first(each)));
      numbers = numbers.after(each);
    }
  }

  void run(Executor& executor, const void* const* operands, void* result) const {
    constexpr int64_t kBytesPerElement = 4;  // Moving so many is as much work as a cheap element.
    for (const Box& box : boxes_) {
      const auto* from = static_cast<const uint8_t*>(*operands++) + box.from;
      auto* to = static_cast<uint8_t*>(result) + box.to;
      const Axis outer = box.axes.front();
      const int64_t cost = box.bytes / outer.size / std::min(box.run, kBytesPerElement);
      parallel_for_ranges(executor, outer.size, cost, [&](int64_t begin, int64_t end) {
        copy(box, 0, end - begin, from + begin * outer.from, to + begin * outer.to);
      });
    }
  }

 private:
  struct Axis {
    int64_t size, from, to;  // The strides are in bytes.
  };
  struct Box {
    int64_t from, to, bytes;
    int64_t run;  // so many bytes follow each other on both sides
    std::vector<Axis> axes;
  };

  static Box make_box(Spec operand, Spec result, Shape numbers) {
    const int64_t rank = result.shape.count, item = result.item_size();
    const auto within = [](int64_t number, int64_t low, int64_t high) {
      require(low <= number && number <= high, "a move is out of range");
      return number;
    };
    int64_t lowest = within(numbers[0], 0, operand.size() - 1), highest = lowest;
    int64_t last = within(numbers[1], 0, result.size() - 1);
    Box box = {lowest * item, last * item, item, item, {}};
    for (int64_t axis = rank - 1, to = 1; axis >= 0; to *= result.shape[axis--]) {
      const int64_t size = within(numbers[2 + axis], 1, result.shape[axis]);
      if (size == 1) continue;
      const int64_t most = operand.size() / (size - 1),
                    from = within(numbers[2 + rank + axis], -most, most);
      (from < 0 ? lowest : highest) += (size - 1) * from;
      last += (size - 1) * to, box.bytes *= size;
      const Axis inner = box.axes.empty() ? Axis{box.run, 1, 1} : box.axes.front();
      if (from * item == inner.size * inner.from && to * item == inner.size * inner.to) {
        (box.axes.empty() ? box.run : box.axes.front().size) *= size;
      } else {
        box.axes.insert(box.axes.begin(), {size, from * item, to * item});
      }
    }
    within(lowest, 0, highest), within(highest, 0, operand.size() - 1),
        within(last, 0, result.size() - 1);
    if (box.axes.empty()) box.axes.push_back({1, 0, 0});
    return box;
  }

  void copy(const Box& box, size_t index, int64_t size, const uint8_t* from, uint8_t* to) const {
    const Axis axis = box.axes[index], inner = box.axes.back();
    if (index + 1 == box.axes.size()) {
      if (box.run == 1 && axis.from == 0 && axis.to == 1) return void(std::memset(to, *from, size));
      return kernels_.copy_rows({from, to, axis.from, axis.to, size, box.run, 0});
    }
    const bool are_planes = axis.from == 1 && inner.to == 1 && axis.to == inner.size;
    if (index + 2 == box.axes.size() && box.run == 1 && are_planes && inner.size <= 4) {
      return kernels_.interleave(from, inner.from, inner.size, size, to);
    }
    if (index + 2 == box.axes.size() && box.run <= 2 && axis.from == box.run &&
        inner.to == box.run && std::min(size, inner.size) * box.run >= Transposition::kLeastBytes) {
      return kernels_.transpose({from, to, inner.from, axis.to, size, inner.size}, box.run);
    }
    // Where the last axis is short, the kernel walks the one before it, a cache's worth at a time.
    constexpr int64_t kShortAxis = 8, kBlock = 1024;
    if (index + 2 == box.axes.size() && inner.size < std::min(kShortAxis, size)) {
      for (; size > 0; size -= kBlock, from += kBlock * axis.from, to += kBlock * axis.to) {
        for (int64_t i = 0; i < inner.size; ++i) {
          kernels_.copy_rows({from + i * inner.from, to + i * inner.to, axis.from, axis.to,
                              std::min(size, kBlock), box.run, 0});
        }
      }
      return;
    }
    for (int64_t i = 0; i < size; ++i) {
      copy(box, index + 1, box.axes[index + 1].size, from + i * axis.from, to + i * axis.to);
    }
  }

  const FusedKernels& kernels_;
  std::vector<Box> boxes_;
};

}  // namespace jq
