// Views of dense, row-major arrays, and checks on them. Anyone can call a registered target, so
// nothing that Python checked is taken on trust. A failed check throws std::invalid_argument.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels/api.h"

namespace jq {

constexpr int64_t divide_up(int64_t a, int64_t divisor) { return (a + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t a, int64_t unit) { return divide_up(a, unit) * unit; }

// Items that someone else owns. A plan never keeps one of these.
template <class T>
struct Span {
  const T* items = nullptr;
  size_t count = 0;

  const T* begin() const { return items; }
  const T* end() const { return items + count; }
  const T& operator[](size_t index) const { return items[index]; }
  const T& back() const { return items[count - 1]; }
  Span first(size_t kept) const { return {items, kept}; }
  Span after(size_t dropped) const { return {items + dropped, count - dropped}; }
  bool operator==(Span other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
};
using Shape = Span<int64_t>;

constexpr Type kFloat = Type::kFloat32, kInt = Type::kInt32;

// An array without its address, which is all that `prepare` learns of inputs and results.
struct Spec {
  Type type;
  Shape shape;

  int64_t size() const {
    int64_t product = 1;
    for (const int64_t length : shape) product *= length;
    return product;
  }
  int64_t item_size() const {
    return type <= Type::kUint8 ? 1 : type == kInt || type == kFloat ? 4 : 2;
  }
  int64_t bytes() const { return size() * item_size(); }
};

// An array with its address. A plan borrows the data of its parameters, which must outlive it.
struct Tensor : Spec {
  void* data;
};
using Tensors = Span<Tensor>;

// How an operator makes codes.
struct CodeOptions {
  Rounding rounding = Rounding::kHalfEven;
  CodeRange range = {0, 0};
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Kernel>
Kernel required(Kernel kernel) {
  require(kernel != nullptr, "no kernel takes these dtypes with this rounding");
  return kernel;
}

inline void require_type(Spec spec, Type type, const char* name) {
  if (spec.type != type) throw std::invalid_argument(std::string(name) + " has the wrong dtype");
}

inline bool is_signed_byte(Spec spec) {
  require(spec.item_size() == 1, "an operand is neither int8 nor uint8");
  return spec.type == Type::kInt8;
}

// A result that holds no codes may stand for those of any type.
inline CodeRange checked(CodeRange range, Type type) {
  const CodeRange limits = type == Type::kInt8     ? CodeRange{INT8_MIN, INT8_MAX}
                           : type == Type::kUint8  ? CodeRange{0, UINT8_MAX}
                           : type == Type::kInt16  ? CodeRange{INT16_MIN, INT16_MAX}
                           : type == Type::kUint16 ? CodeRange{0, UINT16_MAX}
                                                   : CodeRange{INT16_MIN, UINT16_MAX};
  require(limits.min <= range.min && range.min <= range.max && range.max <= limits.max,
          "qmin and qmax must be ordered codes of the result's dtype");
  return range;
}

inline void require_broadcasts(Shape operand, Shape shape) {
  require(operand.count == shape.count, "an operand's rank differs from the result's");
  for (size_t axis = 0; axis < shape.count; ++axis) {
    require(operand[axis] == shape[axis] || operand[axis] == 1,
            "an operand does not broadcast to the result's shape");
  }
}

// Tables have an entry for each code on their last axis, and broadcast on the others.
inline void require_tables(Shape tables, Shape shape, int64_t entries = kByteValues) {
  require(tables.count > 0 && tables.count == shape.count && tables.back() == entries,
          "a table needs the result's rank and an entry for each code");
  require_broadcasts(tables.first(shape.count - 1), shape.first(shape.count - 1));
}

inline void require_elements(Spec result) { require(result.size() > 0, "the result is empty"); }

}  // namespace jq
