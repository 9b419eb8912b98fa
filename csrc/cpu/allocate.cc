#include "cpu/allocate.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

#include "backend/portable.h"

namespace knnmt::cpu {

Buffer allocate(size_t bytes) {
#ifndef __SANITIZE_ADDRESS__  // which cannot see the bounds of a mapping
  constexpr size_t kHugePage = 2 << 20;
  if (bytes >= kHugePage) {
    const size_t mapped = round_up(bytes, kHugePage) + kHugePage;
    void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) throw std::bad_alloc();
    madvise(base, mapped, MADV_HUGEPAGE);
    const uintptr_t aligned = round_up<uintptr_t>(reinterpret_cast<uintptr_t>(base), kHugePage);
    return Buffer(reinterpret_cast<void*>(aligned), [=](void*) { munmap(base, mapped); });
  }
#endif
  void* block = nullptr;
  if (posix_memalign(&block, 64, bytes)) throw std::bad_alloc();
  return Buffer(block, std::free);
}

}  // namespace knnmt::cpu
