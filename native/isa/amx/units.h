// AMX's instructions. Each of its eight registers, a unit here, has 16 rows of 64 bytes.
//
// They are written in assembly because GCC's intrinsics do not declare the memory that they touch.
#pragma once

#include "isa/x86/vnni.h"

namespace jq::JQ_ISA {

constexpr int kUnitRows = 16, kUnitBytes = kUnitRows * kChunk;

#if !JQ_MODELS_INSTRUCTIONS
JQ_INLINE void configure_units() {
  static constexpr struct alignas(64) {
    uint8_t palette = 1, unused[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  __asm__ volatile("ldtilecfg %0" ::"m"(kShapes));
}
JQ_INLINE void release_units() { __asm__ volatile("tilerelease"); }

template <int kUnit>
JQ_INLINE void clear_unit() {
  __asm__ volatile("tilezero %%tmm%c0" ::"i"(kUnit));
}
template <int kUnit>
JQ_INLINE void load_unit(const void* from, int64_t stride) {
  __asm__ volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kUnit) : "memory");
}
template <int kUnit>
JQ_INLINE void store_unit(void* to, int64_t stride) {
  __asm__ volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kUnit) : "memory");
}
template <int kSums, int kCodes, int kWeights>
JQ_INLINE void multiply_units() {
  __asm__ volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kCodes), "i"(kWeights));
}
#else
// This software model serves tests on processors that lack AMX. Like the real instructions, it
// traps unless the units were configured.
struct Units {
  bool are_configured;
  uint8_t bytes[8][kUnitRows][kChunk];
};
inline thread_local Units units;

inline auto& unit_rows(int unit) {
  if (!units.are_configured) __builtin_trap();
  return units.bytes[unit];
}
inline void configure_units() { units = {true, {}}; }
inline void release_units() { units.are_configured = false; }

template <int kUnit>
void clear_unit() {
  __builtin_memset(unit_rows(kUnit), 0, kUnitBytes);
}
template <int kUnit>
void load_unit(const void* from, int64_t stride) {
  for (int row = 0; row < kUnitRows; ++row) {
    store_as(unit_rows(kUnit)[row], load_as<I32>(static_cast<const char*>(from) + row * stride));
  }
}
template <int kUnit>
void store_unit(void* to, int64_t stride) {
  for (int row = 0; row < kUnitRows; ++row) {
    store_as(static_cast<char*>(to) + row * stride, load_as<I32>(unit_rows(kUnit)[row]));
  }
}
template <int kSums, int kCodes, int kWeights>
void multiply_units() {
  for (int row = 0; row < kUnitRows; ++row) {
    I32 sums = load_as<I32>(unit_rows(kSums)[row]);
    for (int quad = 0; quad < kUnitRows; ++quad) {
      add_quads(sums, load_quad(unit_rows(kCodes)[row], quad),
                load_as<I32>(unit_rows(kWeights)[quad]));
    }
    store_as(unit_rows(kSums)[row], sums);
  }
}
#endif

// One or two units of rows times one or two panels. Units 0 to 3 hold the sums, 4 and 5 the rows,
// and 6 and 7 the weights.
template <bool kTall, bool kWide>
struct UnitTile {
  static JQ_INLINE void clear() {
    clear_unit<0>();
    if constexpr (kWide) clear_unit<1>();
    if constexpr (kTall) clear_unit<2>();
    if constexpr (kTall && kWide) clear_unit<3>();
  }
  static JQ_INLINE void add_chunk(const uint8_t* rows, int64_t row_stride, const void* lines,
                                  int64_t line_stride, int64_t panel_stride) {
    load_unit<4>(rows, row_stride);
    load_unit<6>(lines, line_stride);
    multiply_units<0, 4, 6>();
    if constexpr (kWide) {
      load_unit<7>(static_cast<const char*>(lines) + panel_stride, line_stride);
      multiply_units<1, 4, 7>();
    }
    if constexpr (kTall) {
      load_unit<5>(rows + kUnitRows * row_stride, row_stride);
      multiply_units<2, 5, 6>();
    }
    if constexpr (kTall && kWide) multiply_units<3, 5, 7>();
  }
  static JQ_INLINE void store(int32_t* sums, int64_t columns) {
    const int64_t stride = columns * sizeof *sums;
    store_unit<0>(sums, stride);
    if constexpr (kWide) store_unit<1>(sums + kPanelColumns, stride);
    if constexpr (kTall) store_unit<2>(sums + kUnitRows * columns, stride);
    if constexpr (kTall && kWide) store_unit<3>(sums + kUnitRows * columns + kPanelColumns, stride);
  }
};

}  // namespace jq::JQ_ISA
