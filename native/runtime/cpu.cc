#include "runtime/cpu.h"

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace jq {
namespace {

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
#elif defined(__aarch64__)
  add("neon", true);
#endif
  return features;
}

}  // namespace

const std::vector<std::string>& cpu_features() {
  static const std::vector<std::string> features = detect();
  return features;
}

}  // namespace jq
