// Sums and maxima of bytes: over windows, and down the columns of a matrix.
#include "kernels/panel.h"
#include "kernels/select.h"
#include "words.h"

namespace jq::JQ_ISA {
namespace {

// Sums kPanels panels of `count` rows, of which `row(i)` is the i-th.
template <int kPanels, class Row>
JQ_INLINE void sum_panels(int64_t count, Row row, I32* sums) {
  JQ_UNROLL
  for (int i = 0; i < kPanels * kPanelVectors; ++i) sums[i] = splat(0);
  for (int64_t index = 0; index < count; ++index) {
    const auto* codes = row(index);
    JQ_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      I32 vectors[kPanelVectors];
      load_panel(codes + panel * kPanelColumns, vectors);
      JQ_UNROLL
      for (int i = 0; i < kPanelVectors; ++i) sums[panel * kPanelVectors + i] += vectors[i];
    }
  }
}

constexpr int kBlockPanels = kBlockColumns / kPanelColumns;

template <int kPanels, class Row>
JQ_INLINE void store_panel_sums(int64_t count, Row row, int32_t* to, int64_t room) {
  I32 sums[kPanels * kPanelVectors];
  sum_panels<kPanels>(count, row, sums);
  JQ_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    store_panel(to + panel * kPanelColumns, sums + panel * kPanelVectors,
                kPanels > 1 || room > kPanelColumns ? kPanelColumns : room);
  }
}

template <class Code>
void sum_windows(const WindowRun run, int32_t* to, int64_t stride) {
  for (int window = 0; window < run.count; ++window, to += stride) {
    int column = 0;
    const auto tap = [&](int64_t index) JQ_LAMBDA {
      const uint8_t* pixel = run.pixels[window * run.step + index];
      return reinterpret_cast<const Code*>(pixel + run.first_channel + column);
    };
    if (run.columns == kBlockColumns) {
      store_panel_sums<kBlockPanels>(run.taps, tap, to, kBlockColumns);
      continue;
    }
    for (; column < run.columns; column += kPanelColumns) {
      store_panel_sums<1>(run.taps, tap, to + column, run.columns - column);
    }
  }
}

template <class Code, int kWidth, int kVectors>
JQ_INLINE void max_windows_at(const WindowRun& run, int column, int count, uint8_t* to,
                              int64_t stride) {
  typedef Code Codes __attribute__((vector_size(kWidth)));
  for (int window = 0; window < run.count; ++window, to += stride) {
    const uint8_t* const* pixels = run.pixels + window * run.step;
    const int64_t channel = run.first_channel + column;
    Codes best[kVectors];
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) best[i] = load_as<Codes>(pixels[0] + channel + i * kWidth);
    for (int64_t tap = 1; tap < run.taps; ++tap) {
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const Codes codes = load_as<Codes>(pixels[tap] + channel + i * kWidth), before = best[i];
        best[i] = codes > before ? codes : before;
      }
    }
    if (count < kWidth) {
      copy_short(to + column, best, count % kWidth);
      continue;
    }
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) store_as(to + column + i * kWidth, best[i]);
  }
}

template <class Code>
void max_windows(const WindowRun run, uint8_t* to, int64_t stride) {
  constexpr int kWidth = sizeof(I32) > kPanelColumns ? sizeof(I32) : kPanelColumns;
  if (run.columns == kBlockColumns) {
    return max_windows_at<Code, kWidth, kBlockColumns / kWidth>(run, 0, kWidth, to, stride);
  }
  for (int column = 0; column < run.columns; column += kPanelColumns) {
    max_windows_at<Code, kPanelColumns, 1>(run, column, run.columns - column, to, stride);
  }
}

// Long columns add up in 16 bits, where a register holds twice as many sums. Neighbouring bytes are
// added as one word, and the upper ones alone, which tells what the lower ones gave.
template <class Code>
JQ_INLINE void sum_long_columns(const Code* codes, int64_t rows, int64_t width, int32_t* to) {
  constexpr int64_t kShortRows = 256;  // So many unsigned bytes fit.
  constexpr int kRegisters = kBlockColumns / sizeof(Words), kPairs = kBlockColumns / 2;
  constexpr uint16_t kRaise = Code(-1) < 0 ? 128 : 0;
  uint32_t sums[kBlockColumns] = {};
  for (int64_t first = 0; first < rows; first += kShortRows) {
    UnsignedWords both[kRegisters] = {}, upper[kRegisters] = {};
    for (int64_t row = first; row < rows && row < first + kShortRows; ++row, codes += width) {
      // The processor does not foresee the later columns of so many rows.
      prefetch(codes, 2 * kBlockColumns);
      JQ_UNROLL
      for (int i = 0; i < kRegisters; ++i) {
        const UnsignedWords pairs =
            load_as<UnsignedWords>(codes + i * sizeof(Words)) ^ uint16_t { kRaise * 0x101 };
        both[i] += pairs, upper[i] += pairs >> 8;
      }
    }
    uint16_t even[kPairs], odd[kPairs];
    JQ_UNROLL
    for (int i = 0; i < kRegisters; ++i) {
      store_as(even + i * sizeof(Words) / 2, both[i] - (upper[i] << 8));
      store_as(odd + i * sizeof(Words) / 2, upper[i]);
    }
    JQ_ROLLED
    for (int i = 0; i < kPairs; ++i) sums[2 * i] += even[i], sums[2 * i + 1] += odd[i];
  }
  JQ_ROLLED
  for (int i = 0; i < kBlockColumns; ++i) to[i] = sums[i] - kRaise * static_cast<uint32_t>(rows);
}

// The last panel overlaps the one before it, so that nothing past a row is read.
template <class Code>
void sum_wide(const Code* codes, int64_t rows, int64_t width, int64_t columns, int32_t* sums) {
  constexpr int64_t kFewRows = 16;
  int64_t column = 0;
  const auto row = [&](int64_t index) JQ_LAMBDA { return codes + index * width + column; };
  for (; column + kBlockColumns <= columns; column += kBlockColumns) {
    if (rows > kFewRows) {
      sum_long_columns(codes + column, rows, width, sums + column);
    } else {
      store_panel_sums<kBlockPanels>(rows, row, sums + column, kBlockColumns);
    }
  }
  for (; column < columns; column += kPanelColumns) {
    if (column + kPanelColumns > columns) column = columns - kPanelColumns;
    store_panel_sums<1>(rows, row, sums + column, kPanelColumns);
  }
}

// Narrow rows are taken a panel's count at a time, as one wide row.
template <class Code>
void sum_any(const Code* codes, int64_t rows, int64_t width, int64_t columns, int32_t* sums) {
  if (width >= kPanelColumns) return sum_wide(codes, rows, width, columns, sums);
  const int64_t wide_rows = rows / kPanelColumns, wide = kPanelColumns * width;
  int32_t partial[kPanelColumns * kPanelColumns];
  if (wide_rows > 0) sum_wide(codes, wide_rows, wide, wide, partial);
  for (int64_t column = 0; column < width; ++column) {
    int32_t sum = 0;
    for (int64_t at = column; wide_rows > 0 && at < wide; at += width) sum += partial[at];
    for (int64_t row = wide_rows * kPanelColumns; row < rows; ++row)
      sum += codes[row * width + column];
    sums[column] = sum;
  }
}

}  // namespace

void pool(const WindowRun& run, Combine how, void* output, int64_t stride) {
  if (how == Combine::kSum) {
    (run.is_signed ? sum_windows<int8_t> : sum_windows<uint8_t>)(run, static_cast<int32_t*>(output),
                                                                 stride);
  } else {
    (run.is_signed ? max_windows<int8_t> : max_windows<uint8_t>)(run, static_cast<uint8_t*>(output),
                                                                 stride);
  }
}

void sum_columns(const uint8_t* codes, bool is_signed, int64_t rows, int64_t width, int64_t columns,
                 int32_t* sums) {
  if (is_signed) return sum_any(reinterpret_cast<const int8_t*>(codes), rows, width, columns, sums);
  sum_any(codes, rows, width, columns, sums);
}

}  // namespace jq::JQ_ISA
