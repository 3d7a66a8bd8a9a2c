// The usual end of a product in half the instructions, for sets that lack NEON's vqrdmulh. The bias
// and both roundings are one 64-bit addend, and the zero point and the clamp wait for the bytes.
#include "kernels/select.h"

#if __has_include("wide.h")
#include <type_traits>

#include "kernels/elementwise.h"
#include "kernels/panel.h"
#include "kernels/rescale.h"
#include "wide.h"

namespace jq::JQ_ISA {
namespace {

constexpr int kPackedRows = 4 / kPanelVectors;

struct Rescaler {
  I32 even_multiplier, odd_multiplier, even_addend, odd_addend, shift;
  I32 zero_sum;  // the sum that the bias takes to zero

  // A tie rounds up, unless kTiesAway. Then all is doubled, so that the nudge is a whole unit.
  template <bool kTiesAway>
  JQ_INLINE I32 rescale(I32 sum) const {
    const I32 a = kTiesAway ? wrapping_add(sum, sum) : sum;  // Lanes past the end hold anything.
    const I32 high = high_halves(multiply_even(a, even_multiplier) + U64(even_addend),
                                 multiply_even(odd_to_even(a), odd_multiplier) + U64(odd_addend));
    return shift_right(kTiesAway ? high + (sum < zero_sum) : high, shift);
  }
};

template <Rounding kRounding>
struct QuickStage {
  Rescaler rescaler;
  I32 zero_point, low, high, flip;  // the first three as uint8, and what makes that a code
  I32 ties_away, misfit;

  static JQ_INLINE QuickStage prepare(Parameters given, CodeRange range) {
    const F32 scale = given.real(FinishKernel::kScale);
    const Bounds bounds = activation_bounds<kRounding>(given.real(FinishKernel::kLow),
                                                       given.real(FinishKernel::kHigh), scale,
                                                       given.real(FinishKernel::kZeroPoint), range);
    const Multiplier m = ratio_as_multiplier(given.real(FinishKernel::kInputScale),
                                             given.real(FinishKernel::kWeightScale), scale);
    const I32 shift = clamp(m.shift, CodeRange{1, 30}), bias = given.integer(FinishKernel::kBias);
    const I32 small_bias = clamp(bias, CodeRange{-(1 << 30), 1 << 30});
    const I32 offset = small_bias + given.integer(FinishKernel::kOffset);
    // Where the clamp takes all negative results, their ties do not matter.
    const I32 ties_away =
        kRounding == Rounding::kDouble ? (bounds.low < bounds.zero_point) & 1 : splat(0);
    const auto addend = [&](I32 offset, I32 multiplier, I32 shift) JQ_LAMBDA {
      const U64 roundings = (U64{} + (1 << 30)) << (U64(shift) & 63);
      const uint64_t first_rounding = kRounding == Rounding::kSingle ? 0 : 1 << 30;
      return I32((multiply_even(offset, multiplier) + roundings + first_rounding)
                 << (U64(ties_away) & 1));
    };
    const I32 odd_multiplier = odd_to_even(m.value), flip = splat(range.min < 0 ? 128 : 0);
    return {
        {m.value, odd_multiplier, addend(offset, m.value, shift),
         addend(odd_to_even(offset), odd_multiplier, odd_to_even(shift)), shift - 1 + ties_away,
         -offset},
        bounds.zero_point + flip,
        bounds.low + flip,
        bounds.high + flip,
        flip,
        ties_away,
        ((shift != m.shift) & (m.value != 0)) | (bias ^ small_bias) | (bounds.high < bounds.low)};
  }
  JQ_INLINE I32 needs_general() const { return misfit; }
};

using Stage = QuickStage<Rounding::kDouble>;  // the modes differ only in how they are prepared

template <int kRow = 0>
JQ_INLINE void store_rows(uint8_t* to, int64_t stride, Bytes bytes, int rows, int count) {
  const __m128i row = sixteen_bytes<kRow>(bytes);
  if (count == kPanelColumns) {
    store_as(to, row);
  } else {
    copy_short(to, &row, count % kPanelColumns);
  }
  if constexpr (kRow + 1 < kPackedRows) {
    if (kRow + 1 < rows) store_rows<kRow + 1>(to + stride, stride, bytes, rows, count);
  }
}

template <bool kTiesAway>
JQ_INLINE void finish_panel(const SumBlock& block, const Stage& stage, int column, int count) {
  Rescaler rescalers[kPanelVectors];
  JQ_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) {
    rescalers[i] = load_lanes<Rescaler>(*block.fields, block.first_set + column + i * kLanes);
  }
  const auto repeated = [](I32 field) JQ_LAMBDA { return Bytes{} + uint8_t(field[0]); };
  const Bytes low = repeated(stage.low), high = repeated(stage.high), flip = repeated(stage.flip);
  const int16_t zero_point = stage.zero_point[0];
  const int32_t* sums = block.sums + column;
  uint8_t* output = static_cast<uint8_t*>(block.output) + column;
  const auto finish_rows = [&](int rows) JQ_LAMBDA {
    I32 results[4];
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = i / kPanelVectors < rows ? i / kPanelVectors : 0, vector = i % kPanelVectors;
      results[i] = rescalers[vector].template rescale<kTiesAway>(
          load(sums + row * kBlockColumns + vector * kLanes));
    }
    const Bytes bytes = pack_bytes(results, zero_point), raised = bytes < low ? low : bytes;
    store_rows(output, block.output_stride, (raised > high ? high : raised) ^ flip, rows, count);
  };
  int left = block.rows;
  for (; left > kPackedRows; left -= kPackedRows) {
    finish_rows(kPackedRows);
    sums += kPackedRows * kBlockColumns;
    output += kPackedRows * block.output_stride;
  }
  finish_rows(left);
}

void finish(const SumBlock& shared) {
  const SumBlock block = shared;  // a copy, which stores of bytes cannot alias
  const Stage stage = load_row<Stage>(*block.fields, block.first_set);
  const auto for_each_panel = [&](auto ties_away) JQ_LAMBDA {
    int column = 0;
    for (; column + kPanelColumns <= block.columns; column += kPanelColumns) {
      finish_panel<ties_away.value>(block, stage, column, kPanelColumns);
    }
    if (const int left = block.columns - column; left == 8) {
      finish_panel<ties_away.value>(block, stage, column, 8);
    } else if (left > 0) {
      finish_panel<ties_away.value>(block, stage, column, left);
    }
  };
  stage.ties_away[0] ? for_each_panel(std::true_type{}) : for_each_panel(std::false_type{});
}

template <Rounding kRounding>
constexpr FinishKernel kQuickFinish = {prepare<QuickStage<kRounding>>, finish};

}  // namespace

const FinishKernel* select_quick_finish(Rounding rounding) {
  return rounding == Rounding::kDouble     ? &kQuickFinish<Rounding::kDouble>
         : rounding == Rounding::kDoubleUp ? &kQuickFinish<Rounding::kDoubleUp>
         : rounding == Rounding::kSingle   ? &kQuickFinish<Rounding::kSingle>
                                           : nullptr;
}

}  // namespace jq::JQ_ISA
#else
const jq::FinishKernel* jq::JQ_ISA::select_quick_finish(Rounding) { return nullptr; }
#endif
