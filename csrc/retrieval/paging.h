// Reading entries that may not be in memory.
//
// A page fault waits for the disk alone, and reads far around the few bytes that are wanted. Asking
// for all of a search's pages first reads just those, side by side. That costs a system call a
// page, so it is done only while searches do reach the disk.
#pragma once

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace knnmt {

// Lives for one search, and notes whether that read from the disk.
class Paging {
 public:
  ~Paging() {
    if (disk_reads() != reads_before_) {
      cold_searches_left_ = kColdSearches;
    } else if (is_cold()) {
      --cold_searches_left_;
    }
  }

  bool is_cold() const { return cold_searches_left_ > 0; }

  // Starts reading one row of a column, if there is such a column.
  template <class T>
  static void ask_for(const T* column, int64_t row, int width = 1) {
    static const uintptr_t page = sysconf(_SC_PAGESIZE);
    if (!column) return;
    const auto start = reinterpret_cast<uintptr_t>(column + row * width);
    madvise(reinterpret_cast<void*>(start - start % page), start % page + width * sizeof(T),
            MADV_WILLNEED);
  }

 private:
  static constexpr int kColdSearches = 16;

  static long disk_reads() {
    rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_inblock + usage.ru_majflt;
  }

  static inline std::atomic<int> cold_searches_left_{kColdSearches};
  const long reads_before_ = disk_reads();
};

}  // namespace knnmt
