// Add, subtract and multiply in a fixed-point mode.
#include "kernels/estimated_binary.h"
#include "kernels/fixed_point_sum.h"

namespace jq::JQ_ISA {
namespace {

template <Rounding kRounding, class Code>
struct Product {
  I32 a_zero_point, b_zero_point;
  OutputStage<kRounding> stage;

  static JQ_INLINE Product prepare(Parameters given, CodeRange range) {
    const Bounds bounds = result_bounds<kRounding>(given, range);
    const Multiplier m =
        ratio_as_multiplier(given.real(kAScale), given.real(kBScale), result_scale(given));
    return {clamp(given.integer(kAZeroPoint), kCodes<Code>),
            clamp(given.integer(kBZeroPoint), kCodes<Code>),
            OutputStage<kRounding>::make(splat(0), m, bounds.zero_point, bounds.low, bounds.high)};
  }
  JQ_INLINE I32 needs_general() const { return stage.needs_general(); }
  // This could wrap with a 16-bit zero point, for which Python takes the jnp definition.
  JQ_INLINE I32 operator()(I32 a, I32 b, Mode mode) const {
    return stage(bit_cast<I32>(bit_cast<U32>(a - a_zero_point) * bit_cast<U32>(b - b_zero_point)),
                 mode);
  }
};

template <Rounding kRounding, class In, class Out, Binary kOperation>
const ElementwiseKernel* kernel_for() {
  using Op = std::conditional_t<kOperation == Binary::kMultiply, Product<kRounding, In>,
                                Sum<kRounding, In, kOperation == Binary::kSubtract>>;
  return binary_kernel<Op, Op, In, Out, kRounding, kOperation>();
}

}  // namespace

const ElementwiseKernel* select_fixed_point_binary(Binary operation, Type input, Type output,
                                                   Rounding rounding) {
  return with_binary_types(input, output, [=](auto in, auto out) {
    return with_fixed_point_rounding(rounding, [=](auto mode) {
      using In = decltype(in);
      using Out = decltype(out);
      constexpr Rounding kRounding = decltype(mode)::value;
      return operation == Binary::kAdd        ? kernel_for<kRounding, In, Out, Binary::kAdd>()
             : operation == Binary::kSubtract ? kernel_for<kRounding, In, Out, Binary::kSubtract>()
             : operation == Binary::kMultiply ? kernel_for<kRounding, In, Out, Binary::kMultiply>()
                                              : nullptr;
    });
  });
}

}  // namespace jq::JQ_ISA
