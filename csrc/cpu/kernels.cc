#include "cpu/kernels.h"

#include <cstdlib>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace knnmt::cpu {

extern const Kernels portable_kernels, avx2_kernels, avx512vnni_kernels;

namespace {

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    sets.push_back(&avx512vnni_kernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi"))
    sets.push_back(&avx2_kernels);
#endif
  sets.push_back(&portable_kernels);
  return sets;
}

const Kernels& choose() {
  const char* forced = std::getenv("KNNMT_ISA");
  std::string names;
  for (const Kernels* set : supported()) {
    if (!forced || !*forced || std::string(forced) == set->name) return *set;
    names += (names.empty() ? "" : ", ") + std::string(set->name);
  }
  throw DeviceError("KNNMT_ISA is \"" + std::string(forced) + "\", but this CPU runs: " + names +
                    ".");
}

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

int supported_instruction_sets(const char** names) {
  int count = 0;
  for (const Kernels* set : supported()) names[count++] = set->name;
  return count;
}

}  // namespace knnmt::cpu
