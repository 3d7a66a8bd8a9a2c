// The end of a product of 16-bit codes. Its sums need up to 48 bits, so they are doubles, on which
// the compiler vectorizes these loops for every instruction set.
#include "kernels/panel.h"
#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

template <Rounding kRounding>
JQ_INLINE double factor_of(float input_scale, float weight_scale, float scale) {
  if constexpr (!kIsFixedPoint<kRounding>) {
    const float ratio = input_scale * weight_scale / scale;
    return ratio < 0x1p30f ? ratio : 0x1p30f;
  }
  const double exact = double{input_scale} * weight_scale / scale;
  const double ratio = exact > 0x1p20 ? 0x1p20 : exact > 0 ? exact : 0;
  if constexpr (kRounding == Rounding::kFloat64) return ratio;
  // The ratio is rounded to 31 significant bits, and then to 15 that may not carry.
  const uint64_t bits = bit_cast<uint64_t>(ratio) + (1 << 21), unit = uint64_t{1} << 38;
  const uint64_t rounded = (bits + unit / 2) & -unit;
  return bits >> 52 < 1023 - 32 ? 0
                                : bit_cast<double>(rounded - unit * (rounded >> 52 != bits >> 52));
}

template <Rounding kRounding>
struct ToCodes {
  static void prepare(const ParameterTable& table, int count, CodeRange range, WideColumns& made) {
    for (int first = 0; first < count; first += kLanes) {
      const Parameters given = {table.column[0] + first, sizeof table.column[0] / sizeof(int32_t)};
      const Bounds bounds = activation_bounds<kRounding>(
          given.real(FinishKernel::kLow), given.real(FinishKernel::kHigh),
          given.real(FinishKernel::kScale), given.real(FinishKernel::kZeroPoint), range);
      int32_t low[kLanes], high[kLanes];
      store_as(low, bounds.low - bounds.zero_point),
          store_as(high, bounds.high - bounds.zero_point);
      store_as(made.zero_point + first, bounds.zero_point);
      for (int i = 0; i < kLanes; ++i) made.low[first + i] = low[i], made.high[first + i] = high[i];
    }
    for (int i = 0; i < count; ++i) {
      const auto real = [&](int index)
                            JQ_LAMBDA { return bit_cast<float>(table.column[index][i]); };
      made.factor[i] =
          factor_of<kRounding>(real(FinishKernel::kInputScale), real(FinishKernel::kWeightScale),
                               real(FinishKernel::kScale));
    }
  }

  static JQ_INLINE int32_t apply(double sum, float, const WideColumns& each, int set) {
    double steps = sum * each.factor[set];
    if constexpr (!kIsFixedPoint<kRounding>) {
      steps = static_cast<float>(sum) * static_cast<float>(each.factor[set]);
    }
    steps = steps > each.low[set] ? steps : each.low[set];
    steps = steps < each.high[set] ? steps : each.high[set];
    // The conversion then truncates.
    if constexpr (kRounding == Rounding::kDouble) {
      steps = __builtin_floor(steps + 0.5);
    } else if constexpr (kRounding == Rounding::kHalfEven) {
      steps = steps + 0x1.8p52 - 0x1.8p52;
    } else if constexpr (kRounding != Rounding::kTowardZero) {
      steps += __builtin_copysign(0x1.fffffffffffffp-2, steps);
    }
    return static_cast<int32_t>(steps) + each.zero_point[set];
  }
};

void prepare_reals(const ParameterTable& table, int count, CodeRange, WideColumns& made) {
  for (int i = 0; i < count; ++i) {
    made.factor[i] = bit_cast<float>(table.column[FinishKernel::kWeightScale][i]);
    made.low[i] = bit_cast<float>(table.column[FinishKernel::kLow][i]);
    made.high[i] = bit_cast<float>(table.column[FinishKernel::kHigh][i]);
  }
}

struct ToSums {
  static constexpr auto prepare = prepare_reals;
  static JQ_INLINE int32_t apply(double sum, float, const WideColumns& each, int set) {
    const double low = each.low[set] == 0 ? 0 : INT32_MIN, raised = sum > low ? sum : low;
    return static_cast<int32_t>(raised < INT32_MAX ? raised : INT32_MAX);
  }
};

struct ToFloats {
  static constexpr auto prepare = prepare_reals;
  static JQ_INLINE float apply(double sum, float input_scale, const WideColumns& each, int set) {
    const float low = each.low[set], high = each.high[set], weight_scale = each.factor[set];
    const float x = static_cast<float>(sum) * (input_scale * weight_scale);
    const float raised = low > x ? low : x;
    return high < raised ? high : raised;
  }
};

template <class Op, class Out>
void finish(const WideSumBlock& shared) {
  const WideSumBlock block = shared;  // a copy, which stores of bytes cannot alias
  const WideColumns& each = *block.fields;
  const int width = (block.columns + kPanelColumns - 1) / kPanelColumns * kPanelColumns;
  const int first = block.first_set;
  for (int row = 0; row < block.rows; ++row) {
    alignas(64) double sums[kBlockColumns];
    alignas(64) decltype(Op::apply(0, 0, each, 0)) results[kBlockColumns];
    const int at = row * kBlockColumns;
    if (block.high) {
      for (int i = 0; i < width; ++i) {
        sums[i] = 256.0 * block.high[at + i] + block.low[at + i] + each.offset[first + i];
      }
    } else {
      for (int i = 0; i < width; ++i) sums[i] = block.low[at + i] + each.offset[first + i];
    }
    if (const int32_t* upper = block.upper) {
      const int32_t* upper_low = upper + (block.low - block.high);
      for (int i = 0; i < width; ++i)
        sums[i] += 65536.0 * upper[at + i] + 256.0 * upper_low[at + i];
    }
    if (block.row_sums) {
      for (int i = 0; i < width; ++i)
        sums[i] -= block.row_sums[row] * each.weight_zero_point[first + i];
    }
    const float input_scale = block.input_scales[row];
    for (int i = 0; i < width; ++i) results[i] = Op::apply(sums[i], input_scale, each, first + i);
    Out* output = static_cast<Out*>(block.output) + row * block.output_stride;
    for (int column = 0; column < width; column += kPanelColumns) {
      typename Widened<Out>::Vector panel[kPanelVectors];
      JQ_UNROLL
      for (int i = 0; i < kPanelVectors; ++i) panel[i] = load(results + column + i * kLanes);
      const int left = block.columns - column;
      store_panel(output + column, panel, left < kPanelColumns ? left : kPanelColumns);
    }
  }
}

template <class Op, class Out>
constexpr WideFinishKernel kFinish = {Op::prepare, finish<Op, Out>};

}  // namespace

const WideFinishKernel* select_wide_finish(Type output, Rounding rounding) {
  if (output == Type::kInt32) return &kFinish<ToSums, int32_t>;
  const WideFinishKernel* to_floats =
      with_float(output, [](auto out) { return &kFinish<ToFloats, decltype(out)>; });
  if (to_floats) return to_floats;
  return with_output_code(output, [=](auto out) -> const WideFinishKernel* {
    using Out = decltype(out);
    if (rounding == Rounding::kDouble) return &kFinish<ToCodes<Rounding::kDouble>, Out>;
    if (rounding == Rounding::kFloat64) return &kFinish<ToCodes<Rounding::kFloat64>, Out>;
    return with_float_rounding(
        rounding, [](auto mode) { return &kFinish<ToCodes<decltype(mode)::value>, Out>; });
  });
}

}  // namespace jq::JQ_ISA
