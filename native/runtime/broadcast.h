// An operand read as if it had been broadcast, without storing the broadcast.
#pragma once

#include "runtime/tensor.h"

namespace jq {

// It holds no address, so each method that reads takes the operand's `data`.
class Broadcast {
 public:
  // `gather` may write this many elements past its count.
  static constexpr int kOverrun = 8;

  Broadcast() {}
  // The operand's axes beyond the rank of `shape` make up one element, which is then a slice.
  Broadcast(Spec operand, Shape shape);

  // A dense operand repeats nothing.
  bool is_dense() const { return rank_ == 1 && runs_[0].stride != 0; }

  const uint8_t* locate(const void* data, int64_t index) const {
    return static_cast<const uint8_t*>(data) + offset(index) * item_size_;
  }

  // Copies `count` elements, from flat index `first` on.
  void gather(const void* data, int64_t first, int64_t count, void* to) const;

  // Gives those elements in place if they are contiguous there, or else copies them to `scratch`.
  const void* window(const void* data, int64_t first, int64_t count, void* scratch) const;

  // Calls visit(offset, length, is_repeated) for each run of those elements. A run is one stored
  // element `length` times, or `length` stored neighbours.
  template <class Visit>
  void for_each_run(int64_t first, int64_t count, Visit visit) const {
    const Run inner = runs_[0], outer = rank_ > 1 ? runs_[1] : Run{1, 0};
    for (const int64_t end = first + count; first < end;) {
      // Divisions find the place once; the two innermost runs are then walked.
      int64_t column = first % inner.size;
      const int64_t rows = outer.size - first / inner.size % outer.size;
      const int64_t row = offset(first - column);
      for (int64_t i = 0; i < rows && first < end; ++i, column = 0) {
        const int64_t length = std::min(inner.size - column, end - first);
        visit(row + i * outer.stride + column * inner.stride, length, inner.stride == 0);
        first += length;
      }
    }
  }

  struct Range {
    int64_t begin, end;
  };
  // Gives offsets that enclose those of a range of flat indices, by whole slices of the outermost
  // run.
  Range enclosing_offsets(Range indices) const;

 private:
  // Says where the element at a flat index is stored, in elements.
  int64_t offset(int64_t index) const;

  template <class T>
  void gather_as(const void* data, int64_t first, int64_t count, T* to) const;

  // Neighbouring dimensions that are all repeated or all stored, merged; innermost first. Unless
  // the array is empty, each has a size of at least 2, so a 64-bit count bounds their number.
  struct Run {
    int64_t size, stride;
  };
  static constexpr int kMaxRuns = 64;
  Run runs_[kMaxRuns];
  int rank_;
  int64_t item_size_;
};

// An operand whose address the plan keeps.
struct Parameter : Broadcast {
  Parameter() {}
  Parameter(Tensor operand, Shape shape)
      : Broadcast(operand, shape), data(operand.data), size(operand.size()) {}
  void gather(int64_t at, int64_t count, void* to) const { Broadcast::gather(data, at, count, to); }

  const void* data;
  int64_t size;  // So many elements are stored.
};

}  // namespace jq
