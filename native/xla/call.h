// Decodes a custom call into tensors and options, for the handlers of every platform.
#pragma once

#include "operators/product.h"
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

struct CustomCall {
  ffi::Dictionary attributes;
  Tensors in, out;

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
  Rounding rounding() const {
    return parse<Rounding>("rounding", {"half_even", "half_away", "toward_zero", "double",
                                        "double_up", "single", "float64"});
  }
  CodeRange range() const { return {get<int32_t>("qmin"), get<int32_t>("qmax")}; }
  CodeOptions code_options() const { return {rounding(), range()}; }
  Shape sizes(std::string_view name) const {
    const auto given = get<ffi::Span<const int64_t>>(name);
    return {given.begin(), given.size()};
  }
  WindowOptions windows() const {
    return {sizes("window"), sizes("strides"), sizes("dilation"), sizes("padding")};
  }
  ProductOperands product_operands() const { return ProductOperands::of(in); }
  ProductOptions product_options() const {
    const auto format = get<bool>("packed") ? WeightFormat::kQuadPanels : WeightFormat::kHwio;
    return {code_options(), windows(),         get<int64_t>("groups"),
            format,         get<float>("low"), get<float>("high")};
  }
  Normalization normalization() const {
    return {get<bool>("centres"), get<float>("inner_epsilon"), get<float>("outer_epsilon")};
  }
  Binary binary_operation() const {
    return parse<Binary>("operation", {"add", "subtract", "multiply", "divide", "minimum",
                                       "maximum", "squared_difference", "prelu", "xnnpack_add",
                                       "xnnpack_subtract", "xnnpack_multiply"});
  }
};

inline ffi::Error as_error(const char* target, const std::exception& error) {
  return ffi::Error::InvalidArgument(std::string(target) + ": " + error.what());
}

// For a target whose operator checks the number of its buffers.
constexpr size_t kAnyNumber = SIZE_MAX;
// A product in blocks has the most: its rows, six for each of four results, and a workspace of two.
constexpr size_t kMaxBuffers = 27;

// Makes a handler that calls serve(context, call), and reports what that throws to XLA.
template <class Context, class Serve>
ffi::Ffi* bind(const char* name, size_t operands, size_t results, Serve serve,
               std::initializer_list<ffi::Traits> traits = {}) {
  const auto handler = [=](auto context, ffi::Dictionary attributes, ffi::RemainingArgs in,
                           ffi::RemainingRets out) {
    try {
      const size_t given = in.size(), wanted = out.size();
      require(operands == kAnyNumber ? given + wanted <= kMaxBuffers
                                     : given == operands && wanted == results,
              "the number of buffers is wrong");
      Tensor tensors[kMaxBuffers];
      for (size_t i = 0; i < given; ++i) tensors[i] = as_tensor(in.get<ffi::AnyBuffer>(i).value());
      for (size_t i = 0; i < wanted; ++i)
        tensors[given + i] = as_tensor(*out.get<ffi::AnyBuffer>(i).value());
      serve(context, CustomCall{attributes, {tensors, given}, {tensors + given, wanted}});
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      return as_error(name, error);
    }
  };
  auto binding = ffi::Ffi::Bind().Ctx<Context>().Attrs().RemainingArgs().RemainingRets();
  return binding.To(handler, traits).release();
}

// Lists a target, whose handler is made at its first call by bind_<platform>(name, ...).
#define JQ_TARGET(platform, name, ...)                                        \
  [[maybe_unused]] const void* const name = targets[#platform][#name] =       \
      reinterpret_cast<void*>(+[](XLA_FFI_CallFrame* frame) {                 \
        static const ffi::Ffi* handler = bind_##platform(#name, __VA_ARGS__); \
        return handler->Call(frame);                                          \
      })

}  // namespace jq
