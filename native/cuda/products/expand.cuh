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

// It takes a constant that bfloat16 holds.
JQ_INLINE uint32_t pair_of(float x) { return (bit_cast<uint32_t>(x) >> 16) * 0x00010001u; }

JQ_INLINE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// As the low half of a bfloat16, a byte b stands for b * 2^-133. So one exact multiply-add takes it
// to its centred code in units of kUnit, and a second one to its weight.
constexpr float kUnit = 0x1p-6f, kByteToUnits = 0x1p127f;

JQ_INLINE uint32_t as_pair(uint32_t quad, int pair) {
  return __byte_perm(quad, 0, pair ? 0x4342 : 0x4140);
}

// The parameters of one block of a lane's columns, as they are stored.
struct LoadedParameters {
  uint2 first, second, third;
};

struct ColumnParameters {
  uint32_t minus_zero, scale, offset;  // The first is in units of kUnit, and the second per unit.
};

// What the lanes of a kernel share about their weights' format. With kHalves, blocks may have 16.
// With kIsJoint, the parameters are known to be joint ones, so decoding them takes no branch.
template <Codes kCodes, bool kHalves, bool kIsJoint = false>
class Expander {
 public:
  static constexpr int kLines = kCodes == Codes::kBytes ? 8 : kCodes == Codes::kSixBits ? 6 : 4;
  static constexpr int kBlocks = 1 + kHalves;

  // A warp's stage in shared memory has a step's lines of either panel, and then the parameters of
  // each lane.
  static constexpr int kUnitChunks = kLines * kLineBytes / kChunkBytes,
                       kPanelBytes = 4 * kLines * kLineBytes;
  static constexpr int kCodeBytes = 2 * kPanelBytes, kWordsBytes = kWarp * sizeof(uint2);
  static __host__ __device__ int words_of(const BlockMatrices& matrices, const Blocks& blocks) {
    if (matrices.zero_points || matrices.scale_type == Type::kInt16) return 3;
    return blocks.has_offsets || matrices.scale_type == Type::kFloat32 ? 2 : 1;
  }
  static int stage_bytes(const BlockMatrices& matrices, const Blocks& blocks) {
    return kCodeBytes + kBlocks * words_of(matrices, blocks) * kWordsBytes;
  }

  struct Loaded {
    Four<uint32_t> lines[kLines];
    LoadedParameters parameters[kBlocks];
  };

  // It takes a panel, among those of all the matrices, and the next one unless this is the last.
  JQ_INLINE Expander(const BlockMatrices& matrices, const Blocks& blocks, int64_t panel,
                     bool is_last)
      : blocks_(blocks),
        type_(kIsJoint ? Type::kUint16 : matrices.scale_type),
        words_(kIsJoint ? 1 : words_of(matrices, blocks)),
        bytes_((matrices.lines - (kCodes == Codes::kBytes ? matrices.lines % 2 : 0)) * kLineBytes),
        to_second_(is_last ? 0 : matrices.lines * kLineBytes),
        reciprocal_(
            blocks.count == 1 ? 0 : ((1u << 31) - 1) / static_cast<uint32_t>(blocks.octets) + 1),
        last_block_(blocks.count - 1),
        codes_(matrices.panels + panel * matrices.lines * kLineBytes) {
    const int lane = threadIdx.x % kWarp;
    const int64_t parameter =
        (panel + (lane >= 16 && !is_last)) * matrices.scale_lines * kPanelColumns +
        lane / 4 % 4 * 4;
    scales_ = matrices.scales + parameter * (type_ == Type::kFloat32 ? 4 : 2);
    zero_points_ = matrices.zero_points ? matrices.zero_points + parameter : nullptr;
  }

  // Starts to copy a step, for which the warp must then synchronize. Lines past the end are left
  // out, since whatever codes stand in their place meet only zeros.
  JQ_INLINE void copy(int step, uint32_t stage) const {
    const int lane = threadIdx.x % kWarp, first = step * kPanelBytes + lane * kChunkBytes;
    JQ_UNROLL
    for (int i = 0; i < kLines; ++i) {
      const int second = i / (kLines / 2), more = i % (kLines / 2) * kWarp;
      copy_chunk(stage + second * kPanelBytes + chunk_at(lane + more),
                 codes_ + first + second * to_second_ + more * kChunkBytes,
                 first + more * kChunkBytes < bytes_);
    }
    JQ_UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      const uint32_t octet = step * kStepOctets + lane % 4 * kLaneOctets + 2 * i;
      copy_parameters(::min(__umulhi(2 * octet, reciprocal_), last_block_), words_at(stage, i));
    }
  }

  JQ_INLINE Loaded read(uint32_t stage) const {
    Loaded loaded;
    const int lane = threadIdx.x % kWarp;
    const uint32_t first =
        stage + lane / 16 * kPanelBytes + chunk_at(lane % 4 * kUnitChunks + lane / 4 % 4);
    JQ_UNROLL
    for (int i = 0; i < kLines; ++i)
      loaded.lines[i] =
          in_shared<Four<uint32_t>>((first ^ i % 2 * kLineBytes) + i / 2 * 2 * kLineBytes);
    JQ_UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      const auto words = [&](int index) {
        return index < words_ ? in_shared<uint2>(words_at(stage, i) + index * kWordsBytes)
                              : uint2{};
      };
      loaded.parameters[i] = {words(0), words(1), words(2)};
    }
    return loaded;
  }

  // Calls visit(octet, weights) for the lane's octets. The weights lie as [column][pair of
  // depths].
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
          weights[column][pair] = to_weights(quads, pair, columns[column]);
      }
      visit(octet, weights);
    }
  }

 private:
  // The order of a panel's chunks varies, so that a load meets no bank twice.
  static JQ_INLINE uint32_t chunk_at(uint32_t chunk) {
    return (chunk ^ chunk / kUnitChunks * 2) * kChunkBytes;
  }

  JQ_INLINE uint32_t words_at(uint32_t stage, int block) const {
    return stage + kCodeBytes + block * words_ * kWordsBytes + threadIdx.x % kWarp * sizeof(uint2);
  }

  JQ_INLINE void copy_parameters(uint32_t block, uint32_t to) const {
    const auto copy_line = [&](int words, uint32_t line, int more = 0) {
      copy_small<8>(to + words * kWordsBytes, scales_ + line * (2 * kPanelColumns) + more);
    };
    if (words_ == 1) return copy_line(0, block);
    if (type_ == Type::kInt16) {
      const NestedLines lines = nested_lines(blocks_, block);
      copy_line(0, lines.factors), copy_line(1, lines.factors + 1), copy_line(2, lines.multipliers);
    } else if (type_ == Type::kFloat32) {
      copy_line(0, 2 * block), copy_line(1, 2 * block, sizeof(uint2));
    } else {
      copy_line(0, block << blocks_.has_offsets);
      if (blocks_.has_offsets) copy_line(1, 2 * block + 1);
    }
    if (zero_points_) copy_small<4>(to + 2 * kWordsBytes, zero_points_ + block * kPanelColumns);
  }

  JQ_INLINE void decode(const LoadedParameters& loaded, ColumnParameters (&columns)[4]) const {
    constexpr int kBias = kCodes == Codes::kFourBits ? 8 : kCodes == Codes::kSixBits ? 32 : 128;
    const auto word = [](uint2 words, int i) {
      return __byte_perm(i < 2 ? words.x : words.y, 0, i % 2 ? 0x3232 : 0x1010);
    };
    if (kCodes == Codes::kFourBits &&
        type_ == Type::kUint16) {  // These are the commonest, and need no floats.
      JQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t both = word(loaded.first, i);
        // Setting the bits 0x4300 turns a stored zero point z into the bfloat16 128 + z.
        columns[i] = {multiply_add_pairs((both & 0x00070007) | 0x43004300, pair_of(-kUnit),
                                         pair_of((128 + kJointOffset - kBias) * kUnit)),
                      multiply_add_pairs(both >> 1 & 0x7ffc7ffc, pair_of(1 / kUnit), 0), 0};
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
      scales[i] = type_ == Type::kFloat32 ? bit_cast<float>(i % 2 ? pair.y : pair.x)
                  : type_ == Type::kBfloat16 || type_ == Type::kUint16
                      ? short_scale(word(loaded.first, i) & 0xffff, type_)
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
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      // Codes with offsets are centred too, so that what is rounded is small.
      int zero = kCodes == Codes::kSixBits && blocks_.has_offsets ? kBias / 2 : kBias;
      if (zero_points_) zero += static_cast<int8_t>(loaded.third.x >> 8 * i);
      if (type_ == Type::kUint16) zero += joint_zero_point(word(loaded.first, i));
      columns[i] = {twice(-zero * kUnit), twice(scales[i] / kUnit),
                    blocks_.has_offsets ? twice(multiply_add(scales[i], zero, offsets[i])) : 0};
    }
  }

  // The two quads of an octet of one column, as unsigned bytes.
  JQ_INLINE uint2 quads_of(const Loaded& loaded, int octet, int column) const {
    const auto line = [&](int index) { return loaded.lines[index].element[column]; };
    if constexpr (kCodes == Codes::kBytes) {
      return {line(2 * octet) ^ 0x80808080, line(2 * octet + 1) ^ 0x80808080};
    } else if constexpr (kCodes == Codes::kSixBits) {
      const uint32_t a = line(octet / 2 * 3), b = line(octet / 2 * 3 + 1),
                     c = line(octet / 2 * 3 + 2);
      if (octet % 2 == 0) return {a & 0x3f3f3f3f, b & 0x3f3f3f3f};
      return {c & 0x3f3f3f3f,
              (a >> 6 & 0x03030303) | (b >> 4 & 0x0c0c0c0c) | (c >> 2 & 0x30303030)};
    } else if constexpr (kCodes == Codes::kFourBits) {
      return {line(octet) & 0x0f0f0f0f, line(octet) & 0xf0f0f0f0};
    } else {
      const auto* table = reinterpret_cast<const uint32_t*>(blocks_.table);
      const auto look_up = [&](uint32_t nibbles) {
        return __byte_perm(__byte_perm(table[0], table[1], nibbles),
                           __byte_perm(table[2], table[3], nibbles),
                           0x3210 | (nibbles >> 1 & 0x4444));
      };
      const uint32_t low = look_up(line(octet)), high = look_up(line(octet) >> 16);
      return {__byte_perm(low, high, 0x6420) ^ 0x80808080,
              __byte_perm(low, high, 0x7531) ^ 0x80808080};
    }
  }

  JQ_INLINE uint32_t to_weights(uint2 quads, int pair, const ColumnParameters& column) const {
    // The high four bits of a byte were left where they are.
    const bool is_high = kCodes == Codes::kFourBits && pair >= 2;
    const uint32_t centred =
        multiply_add_pairs(as_pair(pair < 2 ? quads.x : quads.y, pair % 2),
                           pair_of(is_high ? kByteToUnits / 16 : kByteToUnits), column.minus_zero);
    return multiply_add_pairs(centred, column.scale, column.offset);
  }

  const Blocks& blocks_;
  const Type type_;
  const int words_, bytes_, to_second_;     // The last two are of a panel.
  const uint32_t reciprocal_, last_block_;  // The first is 2^31 over the octets of a block.
  const uint8_t *codes_, *scales_;
  const int8_t* zero_points_;
};

// Returns choose(an Expander's null pointer), for the one that reads these blocks.
template <class Choose>
auto with_expander(const Blocks& blocks, bool are_joint, Choose choose) {
  const bool are_halves = blocks.count > 1 && blocks.octets < kLaneOctets;
  const auto with = [&](auto codes, auto halves) {
    return choose(static_cast<Expander<codes.value, halves.value>*>(nullptr));
  };
  const auto with_either = [&](auto codes) {
    return are_halves ? with(codes, std::true_type{}) : with(codes, std::false_type{});
  };
  if (blocks.codes == Codes::kFourBits && are_joint && !are_halves)
    return choose(static_cast<Expander<Codes::kFourBits, false, true>*>(nullptr));
  if (blocks.codes == Codes::kFourBits)
    return with_either(std::integral_constant<Codes, Codes::kFourBits>{});
  if (blocks.bits == 8) return with_either(std::integral_constant<Codes, Codes::kBytes>{});
  if (blocks.bits == 6)
    return with(std::integral_constant<Codes, Codes::kSixBits>{}, std::true_type{});
  require(!are_halves, "the CUDA kernels take a table only with blocks of 32");
  return with(std::integral_constant<Codes, Codes::kTable>{}, std::false_type{});
}

// Shared memory holds a step of a row or a column in this order, so that two with neighbouring
// indices meet no bank twice.
constexpr int kStepBytes = kStepOctets * kChunkBytes;
JQ_INLINE uint32_t octet_at(uint32_t octet, uint32_t index) {
  return (octet ^ (octet / 8 * 2) ^ (index % 2)) * kChunkBytes;
}

}  // namespace jq::cuda
