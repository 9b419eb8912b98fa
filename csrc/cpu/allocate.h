#pragma once

#include "backend/backend.h"

namespace knnmt::cpu {

// Aligned to a cache line. Large blocks take huge pages, and no memory until they are touched.
Buffer allocate(size_t bytes);

// Working memory that grows to the largest size asked of it. Growing drops the contents.
template <class T>
class HostScratch {
 public:
  T* reserve(size_t count) {
    if (count > capacity_) {
      buffer_ = allocate(2 * count * sizeof(T));
      capacity_ = 2 * count;
    }
    return static_cast<T*>(buffer_.get());
  }

 private:
  Buffer buffer_;
  size_t capacity_ = 0;
};

}  // namespace knnmt::cpu
