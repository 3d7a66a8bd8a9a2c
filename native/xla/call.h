// Decodes a custom call into tensors and options, for the handlers of every platform.
#pragma once

#include "operators/registry.h"
#include "xla/ffi/api/ffi.h"
#include "xla/targets.h"

namespace jq {

namespace ffi = xla::ffi;

inline Tensor as_tensor(const ffi::AnyBuffer& buffer) {
  // These are in the order of Type.
  constexpr ffi::DataType kTypes[] = {ffi::S8,  ffi::U8,  ffi::S16,  ffi::U16,
                                      ffi::S32, ffi::F16, ffi::BF16, ffi::F32};
  const auto found = std::find(std::begin(kTypes), std::end(kTypes), buffer.element_type());
  require(found != std::end(kTypes), "a buffer has a dtype that no kernel takes");
  const auto shape = buffer.dimensions();
  return {{static_cast<Type>(found - kTypes), {shape.begin(), shape.size()}},
          buffer.untyped_data()};
}

struct Attributes {
  ffi::Dictionary attributes;

  template <class T>
  T get(std::string_view name) const {
    if (const auto value = attributes.get<T>(name); value.has_value()) return *value;
    throw std::invalid_argument(std::string(name) + " is missing or has the wrong type");
  }
  // Finds an attribute's text among `choices`, which are in the order of the enumeration.
  template <class Enum>
  Enum parse(const char* name, std::initializer_list<std::string_view> choices) const {
    const auto text = get<std::string_view>(name);
    const auto found = std::find(choices.begin(), choices.end(), text);
    if (found != choices.end()) return static_cast<Enum>(found - choices.begin());
    throw std::invalid_argument(std::string("unknown ") + name + " '" + std::string(text) + "'");
  }
  Shape sizes(std::string_view name) const {
    const auto given = get<ffi::Span<const int64_t>>(name);
    return {given.begin(), given.size()};
  }

  Options options_of(const Operator& op) const {
    Options found;
    if (op.attributes & kRounding) {
      found.rounding = parse<Rounding>("rounding", {"half_even", "half_away", "toward_zero",
                                                    "double", "double_up", "single", "float64"});
    }
    if (op.attributes & kRange) found.range = {get<int32_t>("qmin"), get<int32_t>("qmax")};
    if (op.attributes & kWindows) {
      found.windows = {sizes("window"), sizes("strides"), sizes("dilation"), sizes("padding")};
    }
    if (op.attributes & kWeightLayout) {
      found.format = get<bool>("packed") ? WeightFormat::kQuadPanels : WeightFormat::kHwio;
      found.groups = get<int64_t>("groups");
      found.low = get<float>("low"), found.high = get<float>("high");
    }
    if (op.attributes & kOperation) {
      found.operation =
          parse<Binary>("operation", {"add", "subtract", "multiply", "divide", "minimum", "maximum",
                                      "squared_difference", "prelu", "xnnpack_add",
                                      "xnnpack_subtract", "xnnpack_multiply"});
    }
    if (op.attributes & kNormalization) {
      found.normalization = {get<bool>("centres"), get<float>("inner_epsilon"),
                             get<float>("outer_epsilon")};
    }
    if (op.attributes & kLogarithm) found.logarithm = get<bool>("logarithm");
    if (op.attributes & kSymmetric) found.symmetric = get<bool>("symmetric");
    if (op.attributes & kBits) found.bits = get<int64_t>("bits");
    if (op.attributes & kNumbers) found.numbers = sizes("numbers");
    if (op.attributes & kFill) found.fill = get<float>("fill");
    if (op.attributes & kClips) found.clips = get<bool>("clips");
    return found;
  }
};

inline ffi::Error as_error(const std::string& target, const std::exception& error) {
  return ffi::Error::InvalidArgument(target + ": " + error.what());
}

// Makes a handler that checks the buffers, calls serve(context, attributes, operands, results), and
// reports what that throws to XLA.
template <class Context, class Serve>
ffi::Ffi* bind(const Operator& op, Serve serve, std::initializer_list<ffi::Traits> traits = {}) {
  const auto handler = [&op, serve](auto context, ffi::Dictionary attributes, ffi::RemainingArgs in,
                                    ffi::RemainingRets out) {
    try {
      const size_t given = in.size(), wanted = out.size();
      require(given + wanted <= kMaxBuffers, "the number of buffers is wrong");
      Tensor tensors[kMaxBuffers];
      for (size_t i = 0; i < given; ++i) tensors[i] = as_tensor(in.get<ffi::AnyBuffer>(i).value());
      for (size_t i = 0; i < wanted; ++i)
        tensors[given + i] = as_tensor(*out.get<ffi::AnyBuffer>(i).value());
      const Tensors operands = {tensors, given}, results = {tensors + given, wanted};
      op.check(operands, results);
      serve(context, Attributes{attributes}, operands, results);
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      return as_error(op.target(), error);
    }
  };
  auto binding = ffi::Ffi::Bind().Ctx<Context>().Attrs().RemainingArgs().RemainingRets();
  return binding.To(handler, traits).release();
}

}  // namespace jq
