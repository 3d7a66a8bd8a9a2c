// On Hopper, four warps multiply their expanded weights by 64 rows of bfloat16 at once, in the
// background. The tensor cores then read the rows from shared memory, in an order of their own.
#pragma once

#include "cuda/products/expand.cuh"

namespace jq::cuda {

// So many warps multiply, and further ones bring them the rows.
constexpr int kGroupRows = 64, kGroupWarps = 8, kCarryingWarps = 4;

// A stage of rows lies as [pair][row][t], where `pair` counts the 16 pairs of depths that the lanes
// 4 * g + t have of the step.
struct GroupRows {
  static constexpr int kPairBytes = kGroupRows * kChunkBytes, kStageBytes = kGroupRows * kStepBytes;

  // All warps meet once for each step, when its rows are in their stage.
  static JQ_INLINE void meet() { synchronize_group<(kGroupWarps + kCarryingWarps) * kWarp>(0); }

  // It is all that the carrying warps do. With three stages, none is filled while it is read.
  template <int kStages>
  static JQ_INLINE void carry(const uint4* input, int rows, int octets, int step, int end,
                              uint32_t stages) {
    static_assert(kStages >= 3);
    constexpr int kApart = 8 * kCarryingWarps, kOwnRows = kGroupRows / kApart;
    const int row = (threadIdx.y - kGroupWarps) * 8 + threadIdx.x % 8, own_octet = threadIdx.x / 8;
    Four<uint32_t> loaded[kOwnRows][4];
    const auto load = [&](int step) {
      JQ_UNROLL
      for (int i = 0; i < 4 * kOwnRows; ++i) {
        const int octet = step * kStepOctets + i % 4 * kLaneOctets + own_octet,
                  own_row = row + i / 4 * kApart;
        loaded[i / 4][i % 4] = {};
        if (step < end && octet < octets && own_row < rows)
          loaded[i / 4][i % 4] =
              reinterpret_cast<const Four<uint32_t>*>(input)[own_row * octets + octet];
      }
    };
    load(step);
    JQ_ROLLED
    for (int stage = 0; step < end; ++step, stage = stage == kStages - 1 ? 0 : stage + 1) {
      JQ_UNROLL
      for (int i = 0; i < 4 * kOwnRows; ++i) {
        const auto word = [&](int t) { return loaded[i / 4][t].element[i % 4]; };
        in_shared<uint4>(stages + stage * kStageBytes + (4 * own_octet + i % 4) * kPairBytes +
                         (row + i / 4 * kApart) * kChunkBytes) = {word(0), word(1), word(2),
                                                                  word(3)};
      }
      show_stores_to_warp_group();
      load(step + 1);
      meet();
    }
  }

  // Starts to multiply an octet of each lane's four columns, and waits for the octet before.
  static JQ_INLINE void multiply(float (&sums)[8][2][4], const uint32_t (&weights)[4][4],
                                 uint32_t stage, int octet) {
    begin_group_products();
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int k = i % 2, pair = i / 2 * 2;
      add_quads(sums, k, weights[2 * k] + pair, weights[2 * k + 1] + pair, stage, 4 * octet + pair);
    }
    end_group_products();
    wait_for_group_products<1>();
  }

  static JQ_INLINE void finish(float (&sums)[8][2][4]) {
    wait_for_group_products<0>();
    JQ_UNROLL
    for (int i = 0; i < 64; ++i) asm volatile("" : "+f"(sums[i / 8][i / 4 % 2][i % 4])::"memory");
  }

 private:
  static JQ_INLINE void add_quads([[maybe_unused]] float (&sums)[8][2][4], [[maybe_unused]] int k,
                                  [[maybe_unused]] const uint32_t* first,
                                  [[maybe_unused]] const uint32_t* second, uint32_t stage,
                                  int pair) {
    // It says, in chunks, how far apart two pairs lie, and two octets of rows.
    [[maybe_unused]] const uint64_t described =
        8ull << 32 | ((kGroupRows << 16 | (stage & 0x3ffff) >> 4) + pair * kGroupRows);
#define JQ_FOUR(i) \
  "+f"(sums[i][k][0]), "+f"(sums[i][k][1]), "+f"(sums[i][k][2]), "+f"(sums[i][k][3])
    JQ_ON_HOPPER(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
        "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;" : JQ_FOUR(0),
        JQ_FOUR(1), JQ_FOUR(2), JQ_FOUR(3), JQ_FOUR(4), JQ_FOUR(5), JQ_FOUR(6),
        JQ_FOUR(7) : "r"(first[0]), "r"(second[0]), "r"(first[1]), "r"(second[1]), "l"(described));
#undef JQ_FOUR
  }
};

}  // namespace jq::cuda
