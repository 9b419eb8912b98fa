// How a shard's mapped entries come from the disk.
//
// Candidates lie all over the files. In huge pages they cost far fewer faults and address lookups,
// but then each fault reads megabytes, which pays only if the files stay in memory. So a shard is
// read that way until it has been read twice over, or never if it is very large. After that, a
// search first asks for its candidates' small pages, which reads just those, side by side. That
// costs a system call a page, so it is done only while searches do reach the disk.
#pragma once

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

namespace knnmt {

class Pager {
 public:
  Pager(const std::vector<std::span<const char>>& columns, size_t most_bytes_whole) {
    size_t bytes = 0;
    for (const auto column : columns) bytes += column.size();
    if (bytes > most_bytes_whole) return;
    for (const auto column : columns) advise(column.data(), column.size(), MADV_HUGEPAGE);
    bytes_left_ = 2 * bytes;
  }

  // Lives for one search, and notes what that read from the disk.
  class Search {
   public:
    explicit Search(Pager& pager) : pager_(pager) {}

    ~Search() {
      if (const int64_t read = bytes_read() - read_before_) {
        pager_.bytes_left_ -= read;
        pager_.cold_searches_left_ = kColdSearches;
      } else if (should_ask()) {
        --pager_.cold_searches_left_;
      }
    }

    bool should_ask() const { return pager_.bytes_left_ <= 0 && pager_.cold_searches_left_ > 0; }

   private:
    Pager& pager_;
    const int64_t read_before_ = bytes_read();
  };

  // Starts reading one row of a column, if there is such a column.
  template <class T>
  static void ask_for(const T* column, int64_t row, int width = 1) {
    if (column) advise(column + row * width, width * sizeof(T), MADV_WILLNEED);
  }

 private:
  static constexpr int kColdSearches = 16;

  static void advise(const void* data, size_t bytes, int advice) {
    static const uintptr_t page = sysconf(_SC_PAGESIZE);
    const auto start = reinterpret_cast<uintptr_t>(data);
    madvise(reinterpret_cast<void*>(start - start % page), start % page + bytes, advice);
  }

  // By this thread. A fault counts for something where the file system reports no blocks.
  static int64_t bytes_read() {
    rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return 512 * usage.ru_inblock + 4096 * usage.ru_majflt;
  }

  std::atomic<int64_t> bytes_left_{0};
  std::atomic<int> cold_searches_left_{kColdSearches};
};

}  // namespace knnmt
