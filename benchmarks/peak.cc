// A core's exact 8-bit products, with nothing to load or store. Each function returns its count.
#include <cstdint>

constexpr int64_t kRounds = 2'000'000;

#define TWELVE_TIMES(name, products, instructions, setup, teardown)                  \
  extern "C" int64_t name() {                                                        \
    __asm__ volatile(setup);                                                         \
    for (int64_t round = 0; round < kRounds; ++round) {                              \
      __asm__ volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" instructions "\n.endr"); \
    }                                                                                \
    __asm__ volatile(teardown);                                                      \
    return kRounds * 12 * products;                                                  \
  }

#if defined(__x86_64__)
TWELVE_TIMES(avx2, 16, "vpmaddwd %ymm13, %ymm14, %ymm15\nvpaddd %ymm15, %ymm\\n, %ymm\\n", "",
             "vzeroupper")
TWELVE_TIMES(avx512, 32, "vpmaddwd %zmm13, %zmm14, %zmm15\nvpaddd %zmm15, %zmm\\n, %zmm\\n", "",
             "vzeroupper")
TWELVE_TIMES(avx_vnni, 32, "{vex} vpdpbusd %ymm13, %ymm14, %ymm\\n", "", "vzeroupper")
TWELVE_TIMES(vnni, 64, "vpdpbusd %zmm13, %zmm14, %zmm\\n", "", "vzeroupper")

extern "C" int64_t amx() {
  alignas(64) static constexpr struct {
    uint8_t palette = 1, unused[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  __asm__ volatile("ldtilecfg %0" ::"m"(kShapes));
  for (int64_t round = 0; round < kRounds / 8; ++round) {
    __asm__ volatile(".irp n,0,1,2,3\ntdpbusd %tmm6, %tmm4, %tmm\\n\n.endr");
  }
  __asm__ volatile("tilerelease");
  return kRounds / 8 * 4 * 16 * 16 * 64;
}
#endif
