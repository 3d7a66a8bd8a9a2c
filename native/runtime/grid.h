// Cuts matrices of results into cells for the threads: blocks of rows within strips of columns.
// Cells are numbered down each strip, so that a thread's next cell mostly has the same weights.
#pragma once

#include "runtime/executor.h"

namespace jq {

struct Cell {
  int64_t matrix, strip;  // strips are numbered through all matrices
  int64_t first_row, first_column;
  int rows, columns;
};

class Grid {
 public:
  struct Axis {
    int64_t size, max_step, unit;  // a step is a multiple of the unit
  };

  Grid() = default;
  // Cuts cells for the threads of `job`, and tells it their count.
  Grid(int64_t matrices, Axis rows, Axis columns, Job& job) : rows_(rows), columns_(columns) {
    // Threads start late and run at different speeds, so each should get several cells. Halving
    // the rows is only for want of a few, since it makes each cell read its weights for less work.
    constexpr int64_t kWantedCells = 4, kNeededCells = 2;
    const auto count = [&] { return job.count = matrices * columns_.steps * rows_.steps; };
    while (count() < kWantedCells * job.threads && job.threads > 1) {
      const bool strips_divide = columns_.step > std::max<int64_t>(columns_.unit, kBlockColumns);
      const bool blocks_divide = rows_.step > rows_.unit;
      if (strips_divide && (columns_.step >= rows_.step || !blocks_divide)) {
        columns_.limit_step(columns_.step / 2);
      } else if (blocks_divide && count() < kNeededCells * job.threads) {
        rows_.limit_step(rows_.step / 2);
      } else {
        break;
      }
    }
  }

  int64_t max_rows() const { return rows_.step; }
  int64_t max_columns() const { return columns_.step; }

  Cell operator[](int64_t index) const {
    const int64_t strip = index / rows_.steps, row = index % rows_.steps * rows_.step;
    const int64_t column = strip % columns_.steps * columns_.step;
    return {strip / columns_.steps,
            strip,
            row,
            column,
            static_cast<int>(std::min(rows_.step, rows_.size - row)),
            static_cast<int>(std::min(columns_.step, columns_.size - column))};
  }

 private:
  struct Cut {
    Cut() = default;
    explicit Cut(Axis axis) : size(axis.size), unit(axis.unit) { limit_step(axis.max_step); }

    void limit_step(int64_t most) {
      steps = divide_up(size, std::max(unit, most / unit * unit));
      step = round_up(divide_up(size, steps), unit);
    }

    int64_t size, unit, step, steps;
  };

  Cut rows_, columns_;
};

}  // namespace jq
