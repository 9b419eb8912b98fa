#include "backend/team.h"

#include <thread>

namespace knnmt {
namespace {

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

void Team::post(Board& board, int pieces, const void* context, Run run) {
  board.run = run;
  board.context = context;
  board.done.store(0, std::memory_order_relaxed);
  board.tickets.store(static_cast<uint32_t>(pieces) << 16, std::memory_order_release);
  while (take(board)) {
  }
  // Only pieces already under way are waited for, so a sleeping helper delays nobody.
  for (int spins = 0; board.done.load(std::memory_order_acquire) < pieces; ++spins) {
    spins < kPatience ? relax() : std::this_thread::yield();
  }
  if (board.failed.exchange(false)) std::rethrow_exception(board.error);
}

bool Team::take(Board& board) {
  uint32_t tickets = board.tickets.load(std::memory_order_relaxed);
  do {
    if ((tickets & 0xffff) >= tickets >> 16) return false;
  } while (!board.tickets.compare_exchange_weak(tickets, tickets + 1, std::memory_order_acquire));
  try {
    board.run(board.context, tickets & 0xffff);
  } catch (...) {
    if (!board.failed.exchange(true)) board.error = std::current_exception();
  }
  board.done.fetch_add(1, std::memory_order_release);
  return true;
}

bool Team::take_any() {
  for (Board& board : boards_) {
    if (take(board)) return true;
  }
  relax();
  return false;
}

}  // namespace knnmt
