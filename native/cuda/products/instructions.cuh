// The PTX instructions that CUDA C++ has no plain spelling for.
#pragma once

#include "cuda/walk.cuh"

namespace jq::cuda {

// Shared memory is copied and read in chunks of so many bytes.
constexpr int kChunkBytes = 16;

// Hides how a value was found. The compiler would otherwise find it anew in each turn of a loop.
JQ_INLINE uint32_t kept(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}
template <class T>
JQ_INLINE const T* kept(const T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// Loops address shared memory in 32 bits.
JQ_INLINE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
template <class T>
JQ_INLINE T& in_shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Starts to copy a chunk to shared memory, if it is wanted. With kIsReused it stays in the L1
// cache.
template <bool kIsReused = false>
JQ_INLINE void copy_chunk(uint32_t to, const void* from, bool is_wanted) {
  if constexpr (kIsReused) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 16;}" ::"r"(
            to),
        "l"(from), "r"(+is_wanted));
  } else {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(
            to),
        "l"(from), "r"(+is_wanted));
  }
}

JQ_INLINE void copy_chunk_or_zeros(uint32_t to, const void* from, bool is_wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_wanted ? 16 : 0));
}

template <int kBytes>
JQ_INLINE void copy_small(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes));
}

// With no branch, so that many such loads can be under way.
JQ_INLINE uint32_t load_byte_or(const uint8_t* from, bool is_wanted, uint32_t otherwise) {
  asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u8 %0, [%1];}"
      : "+r"(otherwise)
      : "l"(from), "r"(+is_wanted));
  return otherwise;
}

JQ_INLINE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
JQ_INLINE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

template <int kThreads>
JQ_INLINE void synchronize_group(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(kThreads) : "memory");
}

// Loads 16 rows of 32 codes, as `add_products` takes two octets of them. Each lane names one chunk.
JQ_INLINE void load_rows(uint32_t (&rows)[4], uint32_t chunk) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(rows[0]), "=r"(rows[1]), "=r"(rows[2]), "=r"(rows[3])
               : "r"(chunk)
               : "memory");
}

// Like `load_rows`, but transposes each square of 8 by 8 numbers of 16 bits.
JQ_INLINE void load_columns(uint32_t (&columns)[4], uint32_t chunk) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(columns[0]), "=r"(columns[1]), "=r"(columns[2]), "=r"(columns[3])
               : "r"(chunk)
               : "memory");
}

// Multiplies a panel by 8 rows over 32 depths, all int8. Lane 4 * g + t gives quad t of two
// columns, and then their quad t + 4. It gets the sums of the rows 2 * t and 2 * t + 1 for each of
// them.
JQ_INLINE void add_products(int32_t (&sums)[4], const uint32_t (&weights)[4],
                            const uint32_t* rows) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(rows[0]),
        "r"(rows[1]));
}

// On Hopper, four warps can multiply their panels by the same 64 rows at once, in the background.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr bool kHasWarpGroups = true;
#define JQ_ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
constexpr bool kHasWarpGroups = false;
#define JQ_ON_HOPPER(...)
#endif

JQ_INLINE void show_stores_to_warp_group() {
  JQ_ON_HOPPER("fence.proxy.async.shared::cta;" :: : "memory");
}
JQ_INLINE void begin_group_products() { JQ_ON_HOPPER("wgmma.fence.sync.aligned;" :: : "memory"); }
JQ_INLINE void end_group_products() {
  JQ_ON_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory");
}

template <int kPending>
JQ_INLINE void wait_for_group_products() {
  JQ_ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Like `add_products` for eight octets of rows. They lie in shared memory as `row_chunk_at` has
// them, from `offset` bytes past `rows` on.
JQ_INLINE void add_group_products([[maybe_unused]] int32_t (*sums)[4],
                                  [[maybe_unused]] const uint32_t (&weights)[4], uint32_t rows,
                                  uint32_t offset) {
  // Rows of 64 bytes in swizzled order, with 512 bytes from one octet to the next.
  [[maybe_unused]] const uint64_t described =
      2ull << 62 | 32ull << 32 | ((1 << 16 | (rows & 0x3ffff) >> 4) + offset / kChunkBytes);
  JQ_ON_HOPPER(
      "wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
      "{%32, %33, %34, %35}, %36, 1;" : "+r"(sums[0][0]),
      "+r"(sums[0][1]), "+r"(sums[0][2]), "+r"(sums[0][3]), "+r"(sums[1][0]), "+r"(sums[1][1]),
      "+r"(sums[1][2]), "+r"(sums[1][3]), "+r"(sums[2][0]), "+r"(sums[2][1]), "+r"(sums[2][2]),
      "+r"(sums[2][3]), "+r"(sums[3][0]), "+r"(sums[3][1]), "+r"(sums[3][2]), "+r"(sums[3][3]),
      "+r"(sums[4][0]), "+r"(sums[4][1]), "+r"(sums[4][2]), "+r"(sums[4][3]), "+r"(sums[5][0]),
      "+r"(sums[5][1]), "+r"(sums[5][2]), "+r"(sums[5][3]), "+r"(sums[6][0]), "+r"(sums[6][1]),
      "+r"(sums[6][2]), "+r"(sums[6][3]), "+r"(sums[7][0]), "+r"(sums[7][1]), "+r"(sums[7][2]),
      "+r"(sums[7][3]) : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]),
      "l"(described));
}

}  // namespace jq::cuda
