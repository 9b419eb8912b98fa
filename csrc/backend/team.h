// Lets threads with no sentences of their own take pieces of the others' kernels.
//
// In bulk every thread runs its own batch and nothing is shared. With one sentence, or at the end
// of a job, the same code splits each kernel across the idle threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <vector>

namespace knnmt {

class Team {
 public:
  explicit Team(int lanes) : boards_(lanes) {}

  // Calls work(begin, end) over [0, count), in pieces of at least `grain`.
  template <class Work>
  void share(int lane, int count, int grain, const Work& work) {
    const int helpers = helpers_.load(std::memory_order_relaxed);
    const int pieces = std::min(count / std::max(grain, 1), kPiecesPerThread * (helpers + 1));
    if (helpers == 0 || pieces < 2) return work(0, count);
    const auto piece = [&](int64_t i) { work(count * i / pieces, count * (i + 1) / pieces); };
    post(boards_[lane], pieces, &piece,
         [](const void* context, int i) { (*static_cast<decltype(&piece)>(context))(i); });
  }

  // Takes pieces until `wanted()` fails, or none has come for a while (then returns false).
  template <class Wanted>
  bool help(const Wanted& wanted) {
    ++helpers_;
    int idle = 0;
    while (idle < kPatience && wanted()) idle = take_any() ? 0 : idle + 1;
    --helpers_;
    return idle < kPatience;
  }

  int helpers() const { return helpers_; }

 private:
  static constexpr int kPiecesPerThread = 2;
  static constexpr int kPatience = 20000;  // about half a millisecond

  using Run = void (*)(const void* context, int piece);

  struct alignas(64) Board {
    std::atomic<uint32_t> tickets{0};  // pieces << 16 | next piece
    std::atomic<int> done{0};
    Run run = nullptr;
    const void* context = nullptr;
    std::atomic<bool> failed{false};
    std::exception_ptr error;
  };

  static void post(Board& board, int pieces, const void* context, Run run);
  static bool take(Board& board);
  bool take_any();

  std::vector<Board> boards_;
  std::atomic<int> helpers_{0};
};

}  // namespace knnmt
