// Expands packed weights to bfloat16 in registers.
//
// A warp takes a strip of 32 columns and a step of 128 depths at a time. Lane 4 * g + t has four
// columns from 4 * g on, and 32 depths from 32 * t on. So it has parameters of its own to decode.
#pragma once

#include "cuda/products/api.h"
#include "cuda/products/four.cuh"
#include "cuda/products/instructions.cuh"
#include "kernels/blocks/short_parameters.h"

namespace jq::cuda {

constexpr int kStripColumns = 32, kLaneOctets = kBlockMultiple / kOctet,
              kStepOctets = 4 * kLaneOctets;

// Pairs of bfloat16 are held in 32 bits.
JQ_INLINE uint32_t twice(float x) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(x));
  return pair;
}

JQ_INLINE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Two bytes of a quad become the low bytes of two bfloat16. A byte b below 128 then gives 128 + b,
// and the byte 128 gives 256. With kNegated, they give the opposite.
template <bool kNegated = false>
JQ_INLINE uint32_t above_128(uint32_t quad, int pair) {
  return __byte_perm(quad, kNegated ? 0xc3 : 0x43, pair ? 0x4342 : 0x4140);
}

// The parameters of one block of a lane's columns, as they were loaded. Decoding is a step of its
// own, so that nothing waits for the loads.
struct LoadedParameters {
  uint2 first, second, third;
};

// A weight is (code - zero) * scale + offset. The difference is exact.
struct ColumnParameters {
  uint32_t minus_zero, scale, offset;
};

// What the lanes of a kernel share about their weights' format. With kHalves, blocks may have 16.
template <Codes kCodes, bool kHalves>
class Expander {
 public:
  static constexpr bool kAreBytes = kCodes == Codes::kBytes || kCodes == Codes::kTable;
  static constexpr int kLines = kCodes == Codes::kBytes ? 8 : kCodes == Codes::kSixBits ? 6 : 4;
  static constexpr int kBlocks = 1 + kHalves;

  struct Loaded {
    Four<uint32_t> lines[kLines];
    LoadedParameters parameters[kBlocks];
  };

  // The panel is the lane's own, among those of all the matrices.
  JQ_INLINE Expander(const BlockMatrices& matrices, const Blocks& blocks, int64_t panel)
      : blocks_(blocks),
        type_(matrices.scale_type),
        lines_(matrices.lines - (kCodes == Codes::kBytes ? matrices.lines % 2 : 0)),
        reciprocal_(
            blocks.count == 1 ? 0 : ((1u << 31) - 1) / static_cast<uint32_t>(blocks.octets) + 1),
        last_block_(blocks.count - 1) {
    const int column = threadIdx.x / 4 % 4 * 4;
    const int64_t parameter = panel * matrices.scale_lines * kPanelColumns + column;
    codes_ = matrices.panels + panel * matrices.lines * kLineBytes + column * kQuad;
    scales_ = matrices.scales + parameter * (type_ == Type::kFloat32 ? 4 : 2);
    zero_points_ = matrices.zero_points ? matrices.zero_points + parameter : nullptr;
  }

  // Lines past the end are taken as zeros.
  JQ_INLINE Loaded load(int step) const {
    Loaded loaded;
    const int unit = 4 * step + threadIdx.x % 4;
    const uint8_t* const first = codes_ + unit * (kLines * kLineBytes);
    JQ_UNROLL
    for (int i = 0; i < kLines; ++i)
      loaded.lines[i] = load_once(first + i * kLineBytes, unit * kLines + i < lines_);
    JQ_UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      const uint32_t octet = unit * kLaneOctets + 2 * i;
      loaded.parameters[i] = load_parameters(::min(__umulhi(2 * octet, reciprocal_), last_block_));
    }
    return loaded;
  }

  // Calls visit(octet, weights) for the lane's octets. The weights lie as [column][pair of depths].
  template <class Visit>
  JQ_INLINE void expand(const Loaded& loaded, Visit visit) const {
    ColumnParameters columns[4];
    JQ_UNROLL
    for (int octet = 0; octet < kLaneOctets; ++octet) {
      if (octet == 0 || (kHalves && octet == 2)) decode(loaded.parameters[octet / 2], columns);
      uint32_t weights[4][4];
      JQ_UNROLL
      for (int column = 0; column < 4; ++column) {
        const uint2 quads = quads_of(loaded, octet, column);
        JQ_UNROLL
        for (int pair = 0; pair < 4; ++pair)
          weights[column][pair] =
              to_weights(pair < 2 ? quads.x : quads.y, pair % 2, columns[column]);
      }
      visit(octet, weights);
    }
  }

 private:
  static JQ_INLINE Four<uint32_t> load_once(const uint8_t* from, bool is_wanted) {
    Four<uint32_t> four = {};
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; "
        "@p ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];}"
        : "+r"(four.element[0]), "+r"(four.element[1]), "+r"(four.element[2]), "+r"(four.element[3])
        : "l"(from), "r"(+is_wanted));
    return four;
  }

  JQ_INLINE LoadedParameters load_parameters(uint32_t block) const {
    const auto line = [&](uint32_t index) {
      return __ldg(reinterpret_cast<const uint2*>(scales_) + index * (kPanelColumns / 4));
    };
    LoadedParameters found = {};
    if (type_ == Type::kInt16) {
      const NestedLines lines = nested_lines(blocks_, block);
      found.first = line(lines.factors), found.third = line(lines.multipliers);
      if (blocks_.has_offsets) found.second = line(lines.factors + 1);
    } else if (type_ == Type::kFloat32) {
      const uint4 four =
          __ldg(reinterpret_cast<const uint4*>(scales_) + block * (kPanelColumns / 4));
      found.first = {four.x, four.y}, found.second = {four.z, four.w};
    } else {
      found.first = line(block << blocks_.has_offsets);
      if (blocks_.has_offsets) found.second = line(2 * block + 1);
    }
    if (zero_points_)
      found.third.x =
          __ldg(reinterpret_cast<const uint32_t*>(zero_points_) + block * (kPanelColumns / 4));
    return found;
  }

  JQ_INLINE void decode(const LoadedParameters& loaded, ColumnParameters (&columns)[4]) const {
    constexpr int kBias = kCodes == Codes::kFourBits ? 8 : kCodes == Codes::kSixBits ? 32 : 0;
    const auto word = [](uint2 words, int i) {
      return __byte_perm(i < 2 ? words.x : words.y, 0, i % 2 ? 0x3232 : 0x1010);
    };
    if (type_ == Type::kUint16) {  // These are the commonest, and need no floats.
      JQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t both = word(loaded.first, i);
        if constexpr (kCodes == Codes::kFourBits) {
          columns[i] = {(both & 0x00070007) + (0xc300 + kBias - kJointOffset) * 0x00010001u,
                        both >> 1 & 0x7ffc7ffc, 0};
        } else {
          columns[i] = {twice(-joint_zero_point(both) - (kAreBytes ? 0 : 128 + kBias)),
                        both >> 1 & 0x7ffc7ffc, 0};
        }
      }
      return;
    }
    const auto half = [&](uint2 words, int i) {
      return __half2float(__ushort_as_half(word(words, i)));
    };
    float scales[4], offsets[4];
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint2 pair = i < 2 ? loaded.first : loaded.second;
      scales[i] = type_ == Type::kFloat32    ? bit_cast<float>(i % 2 ? pair.y : pair.x)
                  : type_ == Type::kBfloat16 ? bit_cast<float>(word(loaded.first, i) << 16)
                                             : half(loaded.first, i);
      offsets[i] = blocks_.has_offsets ? half(loaded.second, i) : 0;
    }
    if (type_ == Type::kInt16) {
      JQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int32_t both = static_cast<int16_t>(word(loaded.third, i));
        scales[i] *= nested_multiplier(both, false), offsets[i] *= nested_multiplier(both, true);
      }
    }
    // Codes with offsets are centred too, so that what is rounded is small.
    const int bias = kCodes == Codes::kSixBits && blocks_.has_offsets ? kBias / 2 : kBias;
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int zero_point = zero_points_ ? static_cast<int8_t>(loaded.third.x >> 8 * i) : 0;
      columns[i] = {twice(-zero_point - (kAreBytes ? 0 : 128 + bias)), twice(scales[i]),
                    blocks_.has_offsets ? twice(multiply_add(scales[i], bias, offsets[i])) : 0};
    }
  }

  // The two quads of an octet of one column, as bytes.
  JQ_INLINE uint2 quads_of(const Loaded& loaded, int octet, int column) const {
    const auto line = [&](int index) { return loaded.lines[index].element[column]; };
    if constexpr (kCodes == Codes::kBytes) {
      return {line(2 * octet), line(2 * octet + 1)};
    } else if constexpr (kCodes == Codes::kSixBits) {
      const uint32_t a = line(octet / 2 * 3), b = line(octet / 2 * 3 + 1),
                     c = line(octet / 2 * 3 + 2);
      if (octet % 2 == 0) return {a & 0x3f3f3f3f, b & 0x3f3f3f3f};
      return {c & 0x3f3f3f3f,
              (a >> 6 & 0x03030303) | (b >> 4 & 0x0c0c0c0c) | (c >> 2 & 0x30303030)};
    } else if constexpr (kCodes == Codes::kFourBits) {
      return {line(octet) & 0x0f0f0f0f, line(octet) >> 4 & 0x0f0f0f0f};
    } else {
      const auto* table = reinterpret_cast<const uint32_t*>(blocks_.table);
      const auto look_up = [&](uint32_t nibbles) {
        return __byte_perm(__byte_perm(table[0], table[1], nibbles),
                           __byte_perm(table[2], table[3], nibbles),
                           0x3210 | (nibbles >> 1 & 0x4444));
      };
      const uint32_t low = look_up(line(octet)), high = look_up(line(octet) >> 16);
      return {__byte_perm(low, high, 0x6420), __byte_perm(low, high, 0x7531)};
    }
  }

  JQ_INLINE uint32_t to_weights(uint32_t quad, int pair, const ColumnParameters& column) const {
    constexpr uint32_t kOnes = 0x3f803f80;
    uint32_t codes = above_128(kAreBytes ? quad & 0x7f7f7f7f : quad, pair);
    if constexpr (kAreBytes)
      codes = multiply_add_pairs(codes, kOnes, above_128<true>(quad & 0x80808080, pair));
    if constexpr (kCodes != Codes::kTable)
      codes = multiply_add_pairs(codes, kOnes, column.minus_zero);
    return multiply_add_pairs(codes, column.scale, column.offset);
  }

  const Blocks& blocks_;
  const Type type_;
  const int lines_;
  const uint32_t reciprocal_, last_block_;  // The first is 2^31 over the octets of a block.
  const uint8_t *codes_, *scales_;
  const int8_t* zero_points_;
};

// Returns choose(an Expander's null pointer), for the one that reads these blocks.
template <class Choose>
auto with_expander(const Blocks& blocks, Choose choose) {
  const bool are_halves = blocks.count > 1 && blocks.octets < kLaneOctets;
  const auto with = [&](auto codes, auto halves) {
    return choose(static_cast<Expander<codes.value, halves.value>*>(nullptr));
  };
  const auto with_either = [&](auto codes) {
    return are_halves ? with(codes, std::true_type{}) : with(codes, std::false_type{});
  };
  if (blocks.codes == Codes::kFourBits)
    return with_either(std::integral_constant<Codes, Codes::kFourBits>{});
  if (blocks.bits == 8) return with_either(std::integral_constant<Codes, Codes::kBytes>{});
  if (blocks.bits == 6)
    return with(std::integral_constant<Codes, Codes::kSixBits>{}, std::true_type{});
  require(!are_halves, "the CUDA kernels take a table only with blocks of 32");
  return with(std::integral_constant<Codes, Codes::kTable>{}, std::false_type{});
}

// Shared memory holds a step of a row or a column in this order, so that no bank is met twice.
constexpr int kStepStride = (kStepOctets + 4) * kChunkBytes;
JQ_INLINE int octet_at(int octet) {
  return (octet % kLaneOctets * 4 + octet / kLaneOctets) * kChunkBytes;
}

}  // namespace jq::cuda
