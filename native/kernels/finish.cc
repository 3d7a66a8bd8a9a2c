// The end of a product: a block of int32 sums becomes codes, floats or biased sums.
#include "kernels/elementwise.h"
#include "kernels/panel.h"
#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

template <Rounding kRounding>
struct ToCodes {
  I32 offset;
  OutputStage<kRounding> stage;

  static JQ_INLINE ToCodes prepare(Parameters given, CodeRange range) {
    const F32 input_scale = given.real(FinishKernel::kInputScale);
    const F32 weight_scale = given.real(FinishKernel::kWeightScale);
    const F32 scale = given.real(FinishKernel::kScale);
    const Bounds bounds = activation_bounds<kRounding>(given.real(FinishKernel::kLow),
                                                       given.real(FinishKernel::kHigh), scale,
                                                       given.real(FinishKernel::kZeroPoint), range);
    return {given.integer(FinishKernel::kOffset),
            OutputStage<kRounding>::make(given.integer(FinishKernel::kBias),
                                         product_ratio<kRounding>(input_scale, weight_scale, scale),
                                         bounds.zero_point, bounds.low, bounds.high)};
  }
  JQ_INLINE I32 needs_general() const { return stage.needs_general(); }
  JQ_INLINE I32 operator()(I32 sum, float, Mode mode) const {
    return stage(wrapping_add(sum, offset), mode);
  }
};

struct ToSums {
  I32 offset, bias, low;

  static JQ_INLINE ToSums prepare(Parameters given, CodeRange) {
    return {given.integer(FinishKernel::kOffset), given.integer(FinishKernel::kBias),
            given.real(FinishKernel::kLow) == 0 ? splat(0) : splat(INT32_MIN)};
  }
  JQ_INLINE I32 needs_general() const { return splat(0); }
  JQ_INLINE I32 operator()(I32 sum, float, Mode) const {
    return max(saturating_add(wrapping_add(sum, offset), bias), low);
  }
};

struct ToFloats {
  I32 offset, bias;
  F32 weight_scale, low, high;

  static JQ_INLINE ToFloats prepare(Parameters given, CodeRange) {
    return {given.integer(FinishKernel::kOffset), given.integer(FinishKernel::kBias),
            given.real(FinishKernel::kWeightScale), given.real(FinishKernel::kLow),
            given.real(FinishKernel::kHigh)};
  }
  JQ_INLINE I32 needs_general() const { return splat(0); }
  JQ_INLINE F32 operator()(I32 sum, float input_scale, Mode) const {
    const I32 biased = saturating_add(wrapping_add(sum, offset), bias);
    const F32 x = to_float(biased) * (splat(input_scale) * weight_scale);
    const F32 raised = low > x ? low : x;
    return high < raised ? high : raised;
  }
};

template <class Op, class Out>
JQ_INLINE void finish_panel(const SumBlock& block, int column, int count, Mode mode) {
  Op ops[kPanelVectors];
  JQ_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) {
    ops[i] = load_lanes<Op>(*block.fields, block.first_set + column + i * kLanes);
  }
  const int32_t* sums = block.sums + column;
  Out* output = static_cast<Out*>(block.output) + column;
  for (int row = 0; row < block.rows; ++row) {
    typename Widened<Out>::Vector results[kPanelVectors];
    JQ_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) {
      results[i] =
          ops[i](load(sums + row * kBlockColumns + i * kLanes), block.input_scales[row], mode);
    }
    store_panel(output + row * block.output_stride, results, count);
  }
}

template <class Op, class Out>
void finish(const SumBlock& shared) {
  const SumBlock block = shared;  // a copy, which stores of bytes cannot alias
  for (int column = 0; column < block.columns; column += kPanelColumns) {
    const int left = block.columns - column, count = left < kPanelColumns ? left : kPanelColumns;
    if (block.general) {
      finish_panel<Op, Out>(block, column, count, {{}, true});
    } else if (count == kPanelColumns) {
      finish_panel<Op, Out>(block, column, kPanelColumns, {{}, false});
    } else {
      finish_panel<Op, Out>(block, column, count, {{}, false});
    }
  }
}

template <class Op, class Out>
constexpr FinishKernel kFinish = {prepare<Op>, finish<Op, Out>};

}  // namespace

const FinishKernel* select_finish(Type output, Rounding rounding) {
  if (output == Type::kInt32) return &kFinish<ToSums, int32_t>;
  const FinishKernel* to_floats =
      with_float(output, [](auto out) { return &kFinish<ToFloats, decltype(out)>; });
  if (to_floats) return to_floats;
  return with_output_code(output, [=](auto out) {
    return with_product_rounding(rounding, [](auto mode) {
      return &kFinish<ToCodes<decltype(mode)::value>, decltype(out)>;
    });
  });
}

}  // namespace jq::JQ_ISA
