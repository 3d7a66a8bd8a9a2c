// Writes windows into an array, in order. The result is meant to share the array's memory.
//
// The windows have the array's axes, after one that counts them. Each has a row of `starts`. A
// window that would reach outside is moved inside if `clips`, and is otherwise dropped.
#pragma once

#include <cstring>
#include <vector>

#include "runtime/tensor.h"

namespace jq {

class WriteWindowsPlan {
 public:
  WriteWindowsPlan(Spec array, Spec windows, Spec starts, Spec result, bool clips)
      : sizes_(array.shape.begin(), array.shape.end()), bytes_(array.bytes()), clips_(clips) {
    const size_t rank = array.shape.count;
    require(windows.type == array.type && result.type == array.type && result.shape == array.shape,
            "the windows or the result do not match the array");
    require(rank > 0 && windows.shape.count == rank + 1 && starts.shape.count == 2 &&
                starts.shape[0] == windows.shape[0] && starts.shape[1] == int64_t(rank),
            "each window needs the array's rank, and a start on each axis");
    window_.assign(windows.shape.begin() + 1, windows.shape.end());
    count_ = windows.size() > 0 ? windows.shape[0] : 0;
    for (size_t axis = 0; axis < rank; ++axis) {
      require(window_[axis] <= sizes_[axis], "a window is larger than the array");
      strides_.push_back(Spec{array.type, array.shape.after(axis + 1)}.bytes());
      if (window_[axis] < sizes_[axis]) last_cut_ = axis;
    }
  }

  void run(const void* array, const void* windows, const void* all_starts, void* result) const {
    if (result != array) std::memcpy(result, array, bytes_);
    const auto* from = static_cast<const uint8_t*>(windows);
    int64_t window_bytes = strides_.back();
    for (const int64_t size : window_) window_bytes *= size;
    for (int64_t i = 0; i < count_; ++i, from += window_bytes) {
      const int32_t* starts = static_cast<const int32_t*>(all_starts) + i * sizes_.size();
      int64_t offset = 0;
      bool is_inside = true;
      for (size_t axis = 0; axis < sizes_.size(); ++axis) {
        const int64_t start = std::clamp<int64_t>(starts[axis], 0, sizes_[axis] - window_[axis]);
        offset += start * strides_[axis], is_inside &= start == starts[axis];
      }
      if (is_inside || clips_) copy(0, from, static_cast<uint8_t*>(result) + offset);
    }
  }

 private:
  // Copies a window's part from this axis on, and gives the end of what it read.
  const uint8_t* copy(size_t axis, const uint8_t* from, uint8_t* to) const {
    if (axis == last_cut_) {
      std::memcpy(to, from, window_[axis] * strides_[axis]);
      return from + window_[axis] * strides_[axis];
    }
    for (int64_t i = 0; i < window_[axis]; ++i)
      from = copy(axis + 1, from, to + i * strides_[axis]);
    return from;
  }

  std::vector<int64_t> sizes_, window_, strides_;
  int64_t bytes_, count_;
  size_t last_cut_ = 0;  // After this axis, a window spans the array.
  bool clips_;
};

}  // namespace jq
