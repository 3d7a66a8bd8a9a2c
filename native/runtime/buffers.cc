#include "runtime/buffers.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace jq {

Type type_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::S8:
      return Type::kInt8;
    case ffi::U8:
      return Type::kUint8;
    case ffi::S16:
      return Type::kInt16;
    case ffi::U16:
      return Type::kUint16;
    case ffi::S32:
      return Type::kInt32;
    case ffi::F16:
      return Type::kFloat16;
    case ffi::BF16:
      return Type::kBfloat16;
    case ffi::F32:
      return Type::kFloat32;
    default:
      throw std::invalid_argument("a buffer has a dtype that no kernel takes");
  }
}

const ffi::AnyBuffer& typed(const ffi::AnyBuffer& buffer, Type type, const char* name) {
  if (type_of(buffer) != type)
    throw std::invalid_argument(std::string(name) + " has the wrong dtype");
  return buffer;
}

bool is_signed_byte(const ffi::AnyBuffer& buffer) {
  const Type type = type_of(buffer);
  require(type == Type::kInt8 || type == Type::kUint8, "an operand is neither int8 nor uint8");
  return type == Type::kInt8;
}

Rounding parse_rounding(std::string_view name) {
  if (name == "half_even") return Rounding::kHalfEven;
  if (name == "half_away") return Rounding::kHalfAway;
  if (name == "toward_zero") return Rounding::kTowardZero;
  if (name == "double") return Rounding::kDouble;
  if (name == "double_up") return Rounding::kDoubleUp;
  if (name == "single") return Rounding::kSingle;
  throw std::invalid_argument("unknown rounding '" + std::string(name) + "'");
}

CodeRange code_range(Type type, int32_t qmin, int32_t qmax) {
  const CodeRange limits = type == Type::kInt8     ? CodeRange{INT8_MIN, INT8_MAX}
                           : type == Type::kUint8  ? CodeRange{0, UINT8_MAX}
                           : type == Type::kInt16  ? CodeRange{INT16_MIN, INT16_MAX}
                           : type == Type::kUint16 ? CodeRange{0, UINT16_MAX}
                                                   : CodeRange{INT16_MIN, UINT16_MAX};
  require(limits.min <= qmin && qmin <= qmax && qmax <= limits.max,
          "qmin and qmax must be ordered codes of the result's dtype");
  return {qmin, qmax};
}

void require_broadcasts(const ffi::AnyBuffer& operand, ffi::Span<const int64_t> shape) {
  const auto sizes = operand.dimensions();
  require(sizes.size() == shape.size(), "an operand's rank differs from the result's");
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    require(sizes[axis] == shape[axis] || sizes[axis] == 1,
            "an operand does not broadcast to the result's shape");
  }
}

const uint8_t* locate_slice(const ffi::AnyBuffer& operand, ffi::Span<const int64_t> shape,
                            size_t axes, int64_t index) {
  const auto sizes = operand.dimensions();
  int64_t offset = 0, stride = ffi::ByteWidth(operand.element_type());
  for (size_t axis = sizes.size(); axis-- > 0; stride *= sizes[axis]) {
    if (axis >= axes) continue;
    if (sizes[axis] != 1) offset += index % shape[axis] * stride;
    index /= shape[axis];
  }
  return static_cast<const uint8_t*>(operand.untyped_data()) + offset;
}

void require_tables(const ffi::AnyBuffer& tables, ffi::Span<const int64_t> shape) {
  const auto sizes = tables.dimensions();
  require(sizes.size() > 0 && sizes.size() == shape.size() && sizes.back() == 256,
          "a table needs the result's rank and 256 entries");
  for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) {
    require(sizes[axis] == shape[axis] || sizes[axis] == 1, "the tables do not broadcast");
  }
}

void advise_huge_pages([[maybe_unused]] const ffi::AnyBuffer& result) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  if (result.size_bytes() < 4 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(result.untyped_data());
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (start + result.size_bytes()) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // a hint: may fail
#endif
}

}  // namespace jq
