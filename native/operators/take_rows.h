// Copies the rows of a table that some ids name. An id beyond the table takes the nearest row.
#pragma once

#include <cstring>

#include "runtime/executor.h"

namespace jq {

struct TakeRowsPlan {
  int64_t ids, rows, row_bytes;

  void run(Executor& executor, const void* given, const void* table, void* result) const {
    constexpr int64_t kBytesPerElement = 4;  // Moving so many is as much work as a cheap element.
    parallel_for_ranges(executor, ids, row_bytes / kBytesPerElement, [&](int64_t i, int64_t end) {
      for (; i < end; ++i) {
        const int64_t row = std::clamp<int64_t>(static_cast<const int32_t*>(given)[i], 0, rows - 1);
        std::memcpy(static_cast<uint8_t*>(result) + i * row_bytes,
                    static_cast<const uint8_t*>(table) + row * row_bytes, row_bytes);
      }
    });
  }
};

// The table's rows lie along its second axis, after one of size 1.
inline TakeRowsPlan prepare_take_rows(Spec ids, Spec table, Spec result) {
  require_type(table, result.type, "the table");
  require(table.shape.count >= 2 && table.shape[0] == 1 &&
              result.size() == ids.size() * (table.size() / table.shape[1]),
          "the result does not match the ids and the table");
  return {ids.size(), table.shape[1], table.bytes() / table.shape[1]};
}

}  // namespace jq
