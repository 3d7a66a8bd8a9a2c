// Between real numbers and codes.
#include "cuda/elementwise.cuh"

namespace jq::cuda {

Launch select_quantize(const Call& call) {
  return with_float(call.input, [&](auto in) {
    return with_output_code(call.output, [&](auto out) {
      return with_float_rounding(call.rounding, [](auto mode) -> Launch {
        constexpr Rounding kRounding = decltype(mode)::value;
        return map<Quantizer<kRounding>, 2, decltype(in), decltype(out), kRounding>;
      });
    });
  });
}

Launch select_dequantize(const Call& call) {
  return with_input_code(call.input, [&](auto in) {
    return with_float(call.output, [](auto out) -> Launch {
      return map<Dequantizer, 2, decltype(in), decltype(out)>;
    });
  });
}

Launch select_fake_quantize(const Call& call) {
  if (call.input != call.output) return nullptr;
  return with_float(call.input, [&](auto real) {
    return with_float_rounding(call.rounding, [](auto mode) -> Launch {
      constexpr Rounding kRounding = decltype(mode)::value;
      return map<FakeQuantizer<kRounding>, 2, decltype(real), decltype(real), kRounding>;
    });
  });
}

}  // namespace jq::cuda
