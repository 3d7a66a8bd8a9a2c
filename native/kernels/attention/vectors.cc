// Takes queries, keys and values to floats, and running softmaxes to results.
#include "kernels/attention/base.h"
#include "kernels/panel.h"

namespace jq::JQ_ISA {
namespace {

template <class In>
void widen(const VectorFormat format, const uint8_t* from, int64_t count, float* to,
           int64_t stride) {
  const int64_t whole = format.width / kVectorMultiple * kVectorMultiple;
  for (; count > 0; --count, to += stride, from += count > 0 ? format.stride : 0) {
    const auto copy = [&](const In* piece, int64_t at) JQ_LAMBDA {
      JQ_UNROLL
      for (int i = 0; i < kVectorMultiple; i += kLanes) store_as(to + at + i, load(piece + i));
    };
    const In* vector = reinterpret_cast<const In*>(from);
    for (int64_t at = 0; at < whole; at += kVectorMultiple) copy(vector + at, at);
    if (whole < format.width) {
      In rest[kVectorMultiple] = {};
      copy_short(rest, vector + whole, (format.width & (kVectorMultiple - 1)) * sizeof(In));
      copy(rest, whole);
    }
  }
}

template <int kBlock>
struct Nibbles {
  using Pairs = int8_t __attribute__((vector_size(8)));
};
template <>
struct Nibbles<32> {
  using Pairs = int8_t __attribute__((vector_size(16)));
};

// A block is a scale in bfloat16 and its codes. The first half of 4-bit codes is in the low bits.
template <int kBits, int kBlock>
void decode(const VectorFormat format, const uint8_t* from, int64_t count, float* to,
            int64_t stride) {
  for (; count > 0; --count, to += stride, from += count > 0 ? format.stride : 0) {
    const uint8_t* block = from;
    for (int64_t at = 0; at < format.padded; at += kBlock, block += 2 + kBlock * kBits / 8) {
      const F32 scale = splat(bit_cast<float>(uint32_t{load_as<uint16_t>(block)} << 16));
      const int8_t* codes = reinterpret_cast<const int8_t*>(block + 2);
      int8_t unpacked[kBlock];
      if constexpr (kBits == 4) {
        const auto pairs = load_as<typename Nibbles<kBlock>::Pairs>(codes);
        store_as(unpacked, (pairs & 15) - 8),
            store_as(unpacked + kBlock / 2, (pairs >> 4 & 15) - 8);
        codes = unpacked;
      }
      JQ_UNROLL
      for (int i = 0; i < kBlock; i += kPanelColumns) {
        I32 panel[kPanelVectors];
        load_panel(codes + i, panel);
        JQ_UNROLL
        for (int j = 0; j < kPanelVectors; ++j)
          store_as(to + at + i + j * kLanes, to_float(panel[j]) * scale);
      }
    }
  }
}

// Codes of 4 bits stand for blocks that were multiplied by a Hadamard matrix. This does that to a
// vector, and is its own inverse.
template <int kBlock>
void rotate_as(float* vector, int64_t width) {
  constexpr float kFactor = kBlock == 16 ? 0.25f : 0.176776695f;
  for (float* block = vector; block < vector + width; block += kBlock) {
    JQ_ROLLED
    for (int round = 1; round < kBlock; round *= 2) {
      float next[kBlock];
      JQ_ROLLED
      for (int i = 0; i < kBlock / 2; ++i) {
        next[2 * i] = block[i] + block[i + kBlock / 2];
        next[2 * i + 1] = block[i] - block[i + kBlock / 2];
      }
      __builtin_memcpy(block, next, sizeof next);
    }
    for (int i = 0; i < kBlock; i += kLanes) store_as(block + i, load(block + i) * kFactor);
  }
}

void rotate(const VectorFormat& format, float* vector) {
  if (format.bits == 4) (format.block == 16 ? rotate_as<16> : rotate_as<32>)(vector, format.padded);
}

template <class Out>
void store_scaled(const float* from, float factor, int64_t width, void* to) {
  for (int64_t at = 0; at < width; at += kPanelColumns) {
    F32 panel[kPanelVectors];
    JQ_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) panel[i] = load(from + at + i * kLanes) * factor;
    store_panel(static_cast<Out*>(to) + at, panel, least<int64_t>(kPanelColumns, width - at));
  }
}

}  // namespace

void load_vectors(const VectorFormat& format, const uint8_t* from, int64_t count, float* to,
                  int64_t stride) {
  (format.type == Type::kFloat32    ? widen<float>
   : format.type == Type::kBfloat16 ? widen<Bfloat16>
   : format.type == Type::kFloat16  ? widen<Float16>
   : format.bits == 8               ? (format.block == 16 ? decode<8, 16> : decode<8, 32>)
   : format.block == 16             ? decode<4, 16>
                                    : decode<4, 32>)(format, from, count, to, stride);
}

void load_query(const AttentionForm& form, const QueryRow& row, float* to) {
  load_vectors(form.query, static_cast<const uint8_t*>(row.query), 1, to, 0);
  for (int64_t at = 0; at < form.query.padded; at += kLanes)
    store_as(to + at, load(to + at) * row.scale);
  rotate(form.key, to);
}

void RowFinisher::sum_hidden_values(const Window& window) {
  fill_floats(hidden_sum_, form_.value.padded, 0);
  hidden_count_ = 0;
  for (int64_t key = 0; key < form_.length; ++key) {
    if (key >= window.first && key < window.end && (!window.mask || window.mask[key])) continue;
    load_vectors(form_.value, head_.values + key * form_.value.stride, 1, value_, 0);
    for (int64_t at = 0; at < form_.value.padded; at += kLanes)
      store_as(hidden_sum_ + at, load(hidden_sum_ + at) + load(value_ + at));
    ++hidden_count_;
  }
}

void RowFinisher::finish(const QueryRow& row, float top, float total, float* sum) {
  // Hidden keys were skipped. They count only in a row that has no score far above theirs.
  if (form_.fill - top >= -80.0f) {
    const bool hides_all = row.narrowed.first >= row.narrowed.end;
    if (!hides_all || hidden_count_ < form_.length) sum_hidden_values(row.given);
    if (hidden_count_ > 0) {
      const float both = greatest(top, form_.fill);
      const F32 own = exp_of_negative(splat(top - both));
      const F32 hidden = exp_of_negative(splat(form_.fill - both));
      for (int64_t at = 0; at < form_.value.padded; at += kLanes)
        store_as(sum + at, load(sum + at) * own + load(hidden_sum_ + at) * hidden);
      top = both, total = total * first_lane(own) + hidden_count_ * first_lane(hidden);
    }
  }
  if (row.log_total) *row.log_total = top + __builtin_logf(total);
  rotate(form_.value, sum);
  (form_.result.type == Type::kFloat32 ? store_scaled<float>
   : form_.result.type == Type::kFloat16
       ? store_scaled<Float16>
       : store_scaled<Bfloat16>)(sum, 1 / total, form_.result.width, row.result);
}

}  // namespace jq::JQ_ISA
