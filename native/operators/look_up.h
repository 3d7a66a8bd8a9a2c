// Replaces each byte by its entry in a table, which is indexed by the unsigned byte.
#pragma once

#include "runtime/broadcast.h"
#include "runtime/executor.h"

namespace jq {

struct LookUpPlan {
  decltype(Kernels::look_up) kernel;
  int64_t size, slice_size;  // The codes of a slice are neighbours, and share a table.
  Broadcast codes;
  Parameter tables;

  void run(Executor& executor, const void* input, void* result) const {
    parallel_for_ranges(executor, size, [&](int64_t begin, int64_t end) {
      for (int64_t count; begin < end; begin += count) {
        const int64_t slice = begin / slice_size, at = begin % slice_size;
        count = std::min(end - begin, slice_size - at);
        kernel(tables.locate(tables.data, slice), codes.locate(input, slice) + at,
               static_cast<uint8_t*>(result) + begin, count);
      }
    });
  }
};

inline LookUpPlan prepare_look_up(const Kernels& kernels, Spec codes, Tensor tables, Spec result) {
  const Shape shape = result.shape;
  require_type(tables, result.type, "the table");
  is_signed_byte(codes), is_signed_byte(tables);
  require_broadcasts(codes.shape, shape);
  require_tables(tables.shape, shape);
  require(codes.shape.back() == shape.back(), "the codes must have the result's last axis");
  size_t axes = shape.count - 1;
  while (axes > 0 && tables.shape[axes - 1] == 1 && codes.shape[axes - 1] == shape[axes - 1])
    --axes;
  return {kernels.look_up,
          result.size(),
          Spec{result.type, shape.after(axes)}.size(),
          {codes, shape.first(axes)},
          {tables, shape.first(axes)}};
}

}  // namespace jq
