#include "runtime/broadcast.h"

#include <algorithm>
#include <cstring>

namespace jq {

BroadcastView::BroadcastView(const xla::ffi::AnyBuffer& operand,
                             xla::ffi::Span<const int64_t> shape)
    : rank_(0),
      data_(static_cast<const std::byte*>(operand.untyped_data())),
      item_size_(xla::ffi::ByteWidth(operand.element_type())) {
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    const bool repeated = operand.dimensions()[axis] == 1;
    if (rank_ > 0 && (runs_[rank_ - 1].stride == 0) == repeated) {
      runs_[rank_ - 1].size *= shape[axis];
    } else {
      runs_[rank_++] = {shape[axis], repeated ? 0 : stride};
    }
    if (!repeated) stride *= shape[axis];
  }
  if (rank_ == 0) runs_[rank_++] = {1, 1};
}

int64_t BroadcastView::offset(int64_t index) const {
  int64_t offset = 0;
  for (int i = 0; i + 1 < rank_; ++i) {
    offset += index % runs_[i].size * runs_[i].stride;
    index /= runs_[i].size;
  }
  return offset + index * runs_[rank_ - 1].stride;
}

BroadcastView::Range BroadcastView::enclosing_offsets(Range indices) const {
  int64_t slice = 1, stored = 1;
  for (int i = 0; i + 1 < rank_; ++i) {
    slice *= runs_[i].size;
    if (runs_[i].stride != 0) stored *= runs_[i].size;
  }
  const int64_t stride = runs_[rank_ - 1].stride;
  return {indices.begin / slice * stride, (indices.end - 1) / slice * stride + stored};
}

template <class T>
void BroadcastView::gather_as(int64_t first, int64_t count, T* to) const {
  const T* data = reinterpret_cast<const T*>(data_);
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

void BroadcastView::gather(int64_t first, int64_t count, void* to) const {
  if (item_size_ == 1) return gather_as(first, count, static_cast<uint8_t*>(to));
  if (item_size_ == 2) return gather_as(first, count, static_cast<uint16_t*>(to));
  gather_as(first, count, static_cast<uint32_t*>(to));
}

const void* BroadcastView::window(int64_t first, int64_t count, void* scratch) const {
  if (is_dense()) return data_ + first * item_size_;
  if (runs_[0].stride != 0 && first % runs_[0].size + count <= runs_[0].size) {
    return data_ + offset(first) * item_size_;
  }
  gather(first, count, scratch);
  return scratch;
}

}  // namespace jq
