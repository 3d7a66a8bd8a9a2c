// Reads and writes the vectors of attention: queries, keys, values and results.
#pragma once

#include "cuda/attention/api.h"
#include "cuda/walk.cuh"

namespace jq::cuda {

constexpr int kLaneWidth = 8;  // A lane takes so many numbers of a key or a value.

constexpr float kLowest = -__FLT_MAX__, kInfinite = __builtin_huge_valf();

// The address of one row in one buffer, or null if there is no such buffer.
JQ_INLINE uint8_t* locate(const Attention& call, unsigned row, int buffer) {
  int64_t offset = 0;
  JQ_ROLLED
  for (int axis = 0; axis < call.axes; row /= call.sizes[axis++])
    offset += row % call.sizes[axis] * call.strides[axis][buffer];
  return call.data[buffer] ? call.data[buffer] + offset : nullptr;
}

// Returns the keys (0) or the values (1) of the row that has these places in the buffers.
JQ_INLINE const uint8_t* chosen_cache(const Attention& call, uint8_t* const* places, int index) {
  const auto* choices = reinterpret_cast<const int32_t*>(places[AttentionLayout::kChoices]);
  const int size = call.stack_sizes[index];
  return places[AttentionLayout::kKey + index] +
         (size > 1 ? clamp(choices[index], 0, size - 1) * call.stack_strides[index] : 0);
}

template <class T>
struct FloatPiece {
  // The compiler would unpack narrower elements at once, and so wait for each load.
  Vector<uint32_t, kLaneWidth * sizeof(T) / 4> words = {};

  JQ_INLINE void load(const VectorFormat& format, const uint8_t* vector, int first) {
    if (first < format.width)
      words = reinterpret_cast<const decltype(words)*>(vector)[first / kLaneWidth];
  }
  JQ_INLINE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) return bit_cast<float>(words.element[i]);
    const uint32_t word = words.element[i * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, Bfloat16>)
      return bit_cast<float>(i % 2 ? word & 0xffff0000 : word << 16);
    return __half2float(__ushort_as_half(word >> 16 * (i % 2)));
  }
};

// A piece of a quantized cache, which docs/storage.md defines. Codes of 4 bits stay rotated.
struct CachePiece {
  uint32_t scale = 0, pairs[kLaneWidth / 2] = {}, shift = 0, mask = 0;

  JQ_INLINE void load(const VectorFormat& format, const uint8_t* vector, int first) {
    if (first >= format.padded) return;
    const int code_bytes = format.block * format.bits / 8, place = first & (format.block - 1);
    const auto* block = reinterpret_cast<const uint16_t*>(
        vector + first / (format.block == 32 ? 32 : 16) * (2 + code_bytes));
    scale = *block, shift = place >= code_bytes ? 4 : 0, mask = (1 << format.bits) - 1;
    JQ_UNROLL
    for (int i = 0; i < kLaneWidth / 2; ++i)
      pairs[i] = block[1 + (place & (code_bytes - 1)) / 2 + i];
  }
  JQ_INLINE float operator[](int i) const {
    const int32_t code = pairs[i / 2] >> (shift + 8 * (i % 2)) & mask;
    return to_float(((code ^ (mask & 128))) - static_cast<int32_t>((mask + 1) / 2)) *
           bit_cast<float>(scale << 16);
  }
};

// Has a team's first lanes bring a vector to the L2 cache.
JQ_INLINE void prefetch_piece(const VectorFormat& format, const uint8_t* vector, int lane) {
  constexpr int kFetchedBytes = 64;
  if (lane * kFetchedBytes < format.bytes)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(vector + lane * kFetchedBytes));
}

JQ_INLINE float load_float(Type type, const uint8_t* vector, int index) {
  if (type == Type::kFloat32) return reinterpret_cast<const float*>(vector)[index];
  return type == Type::kBfloat16 ? widen(reinterpret_cast<const Bfloat16*>(vector)[index])
                                 : widen(reinterpret_cast<const Float16*>(vector)[index]);
}

JQ_INLINE void store_float(Type type, uint8_t* vector, int index, float x) {
  if (type == Type::kFloat32) reinterpret_cast<float*>(vector)[index] = x;
  if (type == Type::kBfloat16) reinterpret_cast<Bfloat16*>(vector)[index] = narrow<Bfloat16>(x);
  if (type == Type::kFloat16) reinterpret_cast<Float16*>(vector)[index] = narrow<Float16>(x);
}

// Gives one number of a vector, after the rotation that a cache of 4 bits has.
template <class Read>
JQ_INLINE float rotated(const VectorFormat& format, int index, Read read) {
  if (format.bits != 4) return read(index);
  const int own = index & (format.block - 1);
  float sum = 0;
  JQ_ROLLED
  for (int i = 0; i < format.block; ++i)
    sum += (__popc(i & own) % 2 ? -1 : 1) * read(index - own + i);
  return sum / sqrtf(format.block);
}

}  // namespace jq::cuda
