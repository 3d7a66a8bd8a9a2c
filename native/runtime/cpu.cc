// Asks the processor and the operating system which instruction sets may be used.
#include "runtime/dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace jq {

bool has_vbmi = false;

namespace {

// Linux makes room for AMX's registers only in a process that asks for it.
[[maybe_unused]] bool may_use_amx() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<std::string> detect() {
  std::vector<std::string> features;
  [[maybe_unused]] const auto add = [&](const char* name, bool present) {
    if (present) features.push_back(name);
  };
#if defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  if (!(ecx & bit_OSXSAVE)) return features;
  uint32_t saved_state = 0;
  __asm__("xgetbv" : "=a"(saved_state), "=d"(edx) : "c"(0));
  const bool saves_ymm = (saved_state & 0x06) == 0x06, saves_zmm = (saved_state & 0xe6) == 0xe6;
  add("fma", saves_ymm && (ecx & bit_FMA));
  add("f16c", saves_ymm && (ecx & bit_F16C));
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return features;
  add("avx2", saves_ymm && (ebx & bit_AVX2));
  add("avx512f", saves_zmm && (ebx & bit_AVX512F));
  add("avx512bw", saves_zmm && (ebx & bit_AVX512BW));
  add("avx512dq", saves_zmm && (ebx & bit_AVX512DQ));
  add("avx512vl", saves_zmm && (ebx & bit_AVX512VL));
  const bool is_modelled = JQ_MODELS_INSTRUCTIONS;
  has_vbmi = !is_modelled && (ecx >> 1 & 1);  // So a build with models tests the way without it.
  add("avx512_vnni", is_modelled || (saves_zmm && (ecx >> 11 & 1)));
  const bool saves_tiles = (saved_state >> 17 & 3) == 3;
  add("amx_int8", is_modelled || (saves_tiles && (edx >> 24 & 3) == 3 && may_use_amx()));
  const bool has_more = eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  add("avx_vnni", is_modelled || (has_more && saves_ymm && (eax >> 4 & 1)));
#elif defined(__aarch64__)
  add("neon", true);
#if defined(__linux__)
  add("dotprod", getauxval(AT_HWCAP) >> 20 & 1);
  add("i8mm", getauxval(AT_HWCAP2) >> 13 & 1);
#elif defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  add("dotprod", has("hw.optional.arm.FEAT_DotProd"));
  add("i8mm", has("hw.optional.arm.FEAT_I8MM"));
#endif
#endif
  return features;
}

}  // namespace

const std::vector<std::string>& cpu_features() {
  static const std::vector<std::string> features = detect();
  return features;
}

}  // namespace jq
