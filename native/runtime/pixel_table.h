// Pointers to the pixels of a block of windows, so that a kernel need not know of edges, strides or
// dilation. Depthwise convolution and pooling both walk it.
#pragma once

#include "runtime/window.h"

namespace jq {

class PixelTable {
 public:
  // Result channel c reads input channel c / multiplier.
  PixelTable(const Windows& windows, bool is_signed, int64_t multiplier = 1);

  // The most rows and channels to ask for at a time, and the working memory that they take.
  int max_rows() const { return max_rows_; }
  int max_columns() const { return max_columns_; }
  int64_t memory_size() const;
  void use_memory(uint8_t* memory) { memory_ = memory; }

  // Points at the windows of some rows, for `columns` result channels from `first_column` on.
  // `padding` has a code for each row.
  void point_at(const uint8_t* images, int64_t first_row, int rows, int64_t first_column,
                int columns, const int32_t* padding);

  // Calls visit(row, run) for each run of windows, for some of those columns.
  template <class Visit>
  void for_each_run(int column, int columns, Visit visit) const {
    for (int i = 0, row = 0; i < run_count_; row += runs_[i++].count) {
      visit(row, WindowRun{runs_[i].pixels, windows_.taps(), step_, runs_[i].count, column, columns,
                           is_signed_});
    }
  }

 private:
  void repeat_channels(const uint8_t** pixels, int64_t count, int64_t first_column, int columns);

  const Windows windows_;
  const bool is_signed_;
  const int64_t multiplier_;
  const bool windows_overlap_;
  const int64_t step_;
  const int max_rows_, max_columns_;
  uint8_t* memory_ = nullptr;
  struct Run {
    const uint8_t* const* pixels;
    int count;
  } runs_[kBlockRows];
  int run_count_ = 0;
  uint8_t last_bytes_[2 * kTableSize];
};

}  // namespace jq
