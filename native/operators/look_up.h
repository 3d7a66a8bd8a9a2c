// Replaces each code by its entry in a table, which is indexed by its bits as an unsigned number.
#pragma once

#include "runtime/broadcast.h"
#include "runtime/executor.h"

namespace jq {

struct LookUpPlan {
  const Kernels& kernels;
  bool is_wide;
  int64_t size, slice_size;  // The codes of a slice are neighbours, and share a table.
  Broadcast codes;
  Parameter tables;

  void run(Executor& executor, const void* input, void* result) const {
    parallel_for_ranges(executor, size, [&](int64_t begin, int64_t end) {
      for (int64_t count; begin < end; begin += count) {
        const int64_t slice = begin / slice_size, at = begin % slice_size;
        count = std::min(end - begin, slice_size - at);
        const uint8_t *entries = tables.locate(tables.data, slice),
                      *from = codes.locate(input, slice);
        if (is_wide) {
          kernels.wide_look_up(reinterpret_cast<const uint16_t*>(entries),
                               reinterpret_cast<const uint16_t*>(from) + at,
                               static_cast<uint16_t*>(result) + begin, count);
        } else {
          kernels.look_up(entries, from + at, static_cast<uint8_t*>(result) + begin, count);
        }
      }
    });
  }
};

inline LookUpPlan prepare_look_up(const Kernels& kernels, Spec codes, Tensor tables, Spec result) {
  const Shape shape = result.shape;
  require_type(tables, result.type, "the table");
  require(codes.type < kInt && tables.type < kInt && codes.item_size() == tables.item_size(),
          "the codes and the table must be integers of one width");
  const bool is_wide = codes.item_size() > 1;
  require_broadcasts(codes.shape, shape);
  require_tables(tables.shape, shape, is_wide ? 1 << 16 : kByteValues);
  require(codes.shape.back() == shape.back(), "the codes must have the result's last axis");
  size_t axes = shape.count - 1;
  while (axes > 0 && tables.shape[axes - 1] == 1 && codes.shape[axes - 1] == shape[axes - 1])
    --axes;
  return {kernels,
          is_wide,
          result.size(),
          Spec{result.type, shape.after(axes)}.size(),
          {codes, shape.first(axes)},
          {tables, shape.first(axes)}};
}

}  // namespace jq
