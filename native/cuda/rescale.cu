// From integers to codes.
#include "cuda/elementwise.cuh"

namespace jq::cuda {

Launch select_requantize(const Call& call) {
  return with_input_code(call.input, [&](auto in) {
    return with_output_code(call.output, [&](auto out) {
      return with_rounding(call.rounding, [](auto mode) -> Launch {
        constexpr Rounding kRounding = decltype(mode)::value;
        return map<Requantizer<kRounding>, 4, decltype(in), decltype(out), kRounding>;
      });
    });
  });
}

Launch select_output_stage(const Call& call) {
  if (call.input != Type::kInt32) return nullptr;
  return with_output_code(call.output, [&](auto out) {
    return with_rounding(call.rounding, [](auto mode) -> Launch {
      constexpr Rounding kRounding = decltype(mode)::value;
      return map<GivenStage<kRounding>, 6, int32_t, decltype(out), kRounding>;
    });
  });
}

}  // namespace jq::cuda
