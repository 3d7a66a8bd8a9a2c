#include "runtime/broadcast.h"

#include <cstring>

namespace jq {

Broadcast::Broadcast(Spec operand, Shape shape)
    : rank_(0), item_size_(Spec{operand.type, operand.shape.after(shape.count)}.bytes()) {
  int64_t stride = 1;
  for (size_t axis = shape.count; axis-- > 0;) {
    if (shape[axis] == 1) continue;
    const bool repeated = operand.shape[axis] == 1;
    if (rank_ > 0 && (runs_[rank_ - 1].stride == 0) == repeated) {
      runs_[rank_ - 1].size *= shape[axis];
    } else {
      require(rank_ < kMaxRuns, "an operand broadcasts along too many axes");
      runs_[rank_++] = {shape[axis], repeated ? 0 : stride};
    }
    if (!repeated) stride *= shape[axis];
  }
  if (rank_ == 0) runs_[rank_++] = {1, 1};
}

int64_t Broadcast::offset(int64_t index) const {
  int64_t offset = 0;
  for (int i = 0; i + 1 < rank_; ++i) {
    offset += index % runs_[i].size * runs_[i].stride;
    index /= runs_[i].size;
  }
  return offset + index * runs_[rank_ - 1].stride;
}

Broadcast::Range Broadcast::enclosing_offsets(Range indices) const {
  int64_t slice = 1, stored = 1;
  for (int i = 0; i + 1 < rank_; ++i) {
    slice *= runs_[i].size;
    if (runs_[i].stride != 0) stored *= runs_[i].size;
  }
  const int64_t stride = runs_[rank_ - 1].stride;
  return {indices.begin / slice * stride, (indices.end - 1) / slice * stride + stored};
}

template <class T>
void Broadcast::gather_as(const void* from, int64_t first, int64_t count, T* to) const {
  const T* data = static_cast<const T*>(from);
  for_each_run(first, count, [&](int64_t offset, int64_t length, bool is_repeated) {
    if (!is_repeated) {
      std::memcpy(to, data + offset, length * sizeof(T));
    } else if (length <= kOverrun) {
      std::fill_n(to, kOverrun, T{data[offset]});  // a fixed count is one or two vector stores
    } else {
      std::fill_n(to, length, T{data[offset]});
    }
    to += length;
  });
}

void Broadcast::gather(const void* data, int64_t first, int64_t count, void* to) const {
  if (item_size_ == 1) return gather_as(data, first, count, static_cast<uint8_t*>(to));
  if (item_size_ == 2) return gather_as(data, first, count, static_cast<uint16_t*>(to));
  gather_as(data, first, count, static_cast<uint32_t*>(to));
}

const void* Broadcast::window(const void* data, int64_t first, int64_t count, void* scratch) const {
  if (is_dense()) return static_cast<const uint8_t*>(data) + first * item_size_;
  if (runs_[0].stride != 0 && first % runs_[0].size + count <= runs_[0].size) {
    return locate(data, first);
  }
  gather(data, first, count, scratch);
  return scratch;
}

}  // namespace jq
