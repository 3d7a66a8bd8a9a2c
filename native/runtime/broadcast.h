// An operand read as if it had been broadcast, without storing the broadcast.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace jq {

class BroadcastView {
 public:
  // How many elements past its count `gather` may write.
  static constexpr int kOverrun = 8;

  BroadcastView() {}
  // `operand` broadcast to `shape`, which must not be empty. The operand's dimensions beyond that
  // rank must be 1.
  BroadcastView(const xla::ffi::AnyBuffer& operand, xla::ffi::Span<const int64_t> shape);

  // True if nothing is repeated.
  bool is_dense() const { return rank_ == 1 && runs_[0].stride != 0; }

  // Copies `count` elements, from flat index `first` on.
  void gather(int64_t first, int64_t count, void* to) const;

  // The same elements: in place if they are contiguous there, and otherwise copied to `scratch`.
  const void* window(int64_t first, int64_t count, void* scratch) const;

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
  // Offsets that enclose those of a range of flat indices, by whole slices of the outermost run.
  Range enclosing_offsets(Range indices) const;

 private:
  // Where the element at a flat index is stored, in elements.
  int64_t offset(int64_t index) const;

  template <class T>
  void gather_as(int64_t first, int64_t count, T* to) const;

  // Neighbouring dimensions that are all repeated or all stored, merged; innermost first. Each has
  // a size of at least 2, so a 64-bit element count bounds their number.
  struct Run {
    int64_t size, stride;
  };
  Run runs_[64];
  int rank_;
  const std::byte* data_;
  size_t item_size_;
};

}  // namespace jq
