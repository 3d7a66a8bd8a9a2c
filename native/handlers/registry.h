// The custom-call targets of the library. Exported programs refer to them by name, so a released
// name keeps its operands, attributes and meaning for good: a change takes a new version suffix.
#pragma once

#include <map>
#include <string>

#include "runtime/buffers.h"

namespace jq {

// By platform, and then by name. A name means the same on each platform.
inline std::map<std::string, std::map<std::string, XLA_FFI_Handler*>>& targets() {
  static std::map<std::string, std::map<std::string, XLA_FFI_Handler*>> handlers;
  return handlers;
}

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

constexpr Type kFloat = Type::kFloat32, kInt = Type::kInt32;

// How every binding starts.
inline auto bind_call() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<std::string_view>("backend");
}

// How the binding of a call that rounds to codes starts.
inline auto bind_rounding_call() {
  return bind_call().Attr<std::string_view>("rounding").Attr<int32_t>("qmin").Attr<int32_t>("qmax");
}

// Adds the attributes of WindowOptions to a binding.
template <class Binding>
auto with_window(Binding&& binding) {
  using Sizes = ffi::Span<const int64_t>;
  return std::move(binding)
      .template Attr<Sizes>("window")
      .template Attr<Sizes>("strides")
      .template Attr<Sizes>("dilation")
      .template Attr<Sizes>("padding");
}

// Ends a binding with its operands and results.
template <int kOperands, int kResults, class Binding>
auto with_buffers(Binding&& binding) {
  if constexpr (kOperands > 0) {
    return with_buffers<kOperands - 1, kResults>(std::move(binding).template Arg<Buffer>());
  } else if constexpr (kResults > 1) {
    return with_buffers<0, kResults - 1>(std::move(binding).template Ret<Buffer>());
  } else {
    return std::move(binding).template Ret<Buffer>();
  }
}

}  // namespace jq

#define JQ_REGISTER_TARGET(name, handler, ...)          \
  XLA_FFI_DEFINE_HANDLER(name, handler, (__VA_ARGS__)); \
  [[maybe_unused]] const bool name##_is_registered =    \
      ::jq::targets()["cpu"].emplace(#name, name).second
