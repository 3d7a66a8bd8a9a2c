// Checks on what XLA hands to a handler. Anyone can call a registered target, so nothing that
// Python checked is taken on trust. A failed check throws std::invalid_argument.
#pragma once

#include <stdexcept>
#include <string_view>

#include "kernels/api.h"
#include "xla/ffi/api/ffi.h"

namespace jq {

namespace ffi = xla::ffi;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Type type_of(const ffi::AnyBuffer& buffer);

// Returns `buffer`, which must hold `type`.
const ffi::AnyBuffer& typed(const ffi::AnyBuffer& buffer, Type type, const char* name);

// `buffer` must hold int8 or uint8.
bool is_signed_byte(const ffi::AnyBuffer& buffer);

Rounding parse_rounding(std::string_view name);

// qmin and qmax, which must be codes of `type`.
CodeRange code_range(Type type, int32_t qmin, int32_t qmax);

// `operand` must have the rank of `shape`, and in each dimension its size or 1.
void require_broadcasts(const ffi::AnyBuffer& operand, ffi::Span<const int64_t> shape);

// The same for all axes but the last, on which `tables` must have 256 entries.
void require_tables(const ffi::AnyBuffer& tables, ffi::Span<const int64_t> shape);

// Where `operand` holds slice `index` of the first `axes` axes of `shape`, to which it broadcasts.
const uint8_t* locate_slice(const ffi::AnyBuffer& operand, ffi::Span<const int64_t> shape,
                            size_t axes, int64_t index);

// A large result is fresh memory, whose page faults can cost more than the arithmetic.
void advise_huge_pages(const ffi::AnyBuffer& result);

// Runs a handler's body, and reports an exception to XLA.
template <class Body>
ffi::Error reporting_errors(const char* name, Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("jaxquant ") + name + ": " + error.what());
  }
}

}  // namespace jq
