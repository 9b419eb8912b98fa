// A block's threads as fibers of one host thread.
#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <bit>
#include <cstdio>
#include <memory>
#include <unordered_map>

constinit thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 32 << 10;

enum class State { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };

struct Fiber {
  std::unique_ptr<char[]> stack;
  jmp_buf place;
  State state;
  unsigned exchanges;
};

struct Block {
  Fiber fibers[1024];
  jmp_buf scheduler;
  const Work* thread;
  uint64_t values[2][32];  // a lane may give its next value while others still read the last
  std::unordered_map<const void*, bool> backward;
};

constinit thread_local Block* block = nullptr;

void pause(State state) {
  Fiber& fiber = block->fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.place)) _longjmp(block->scheduler, 1);
}

void serve() {
  for (;; pause(State::kDone)) (*block->thread)();
}

// A context only starts a fiber: switching by longjmp needs no system call.
void resume(unsigned thread) {
  Fiber& fiber = block->fibers[thread];
  threadIdx = dim3(thread, 0);
  if (_setjmp(block->scheduler)) return;
  if (fiber.stack) _longjmp(fiber.place, 1);
  fiber.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

// Runs a warp up to the block's next barrier, and returns whether it has more to do.
bool run_warp(unsigned first, bool backward) {
  const unsigned lanes = min(32u, blockDim.x - first);
  for (;;) {
    unsigned counts[4] = {};
    for (unsigned i = 0; i < lanes; ++i) {
      const unsigned thread = first + (backward ? lanes - 1 - i : i);
      if (block->fibers[thread].state != State::kDone) resume(thread);
      ++counts[int(block->fibers[thread].state)];
    }
    if (counts[int(State::kAtWarpBarrier)] == 32) continue;
    if (counts[int(State::kAtBlockBarrier)] == lanes) return true;
    if (counts[int(State::kDone)] == lanes) return false;
    std::fputs("CUDA emulator: only some lanes of a warp reached a barrier\n", stderr);
    std::abort();
  }
}

void run_block(bool backward) {
  for (unsigned i = 0; i < blockDim.x; ++i) {
    block->fibers[i].state = State::kReady;
    block->fibers[i].exchanges = 0;
  }
  const unsigned warps = (blockDim.x + 31) / 32;
  for (bool more = true; more;) {
    more = false;
    for (unsigned i = 0; i < warps; ++i)
      more |= run_warp(32 * (backward ? warps - 1 - i : i), backward);
  }
}

}  // namespace

const uint64_t* exchange(uint64_t value) {
  uint64_t* values = block->values[block->fibers[threadIdx.x].exchanges++ % 2];
  values[threadIdx.x % 32] = value;
  pause(State::kAtWarpBarrier);
  return values;
}

void mma(const uint32_t (&registers)[6], float (&sums)[4]) {
  const uint64_t* lanes = exchange(uintptr_t(registers));
  // Column k of A's row or B's column `line`, whose registers are `low` and, from k = 8 on, `high`.
  const auto element = [&](int line, int k, int low, int high) {
    const uint32_t pair =
        reinterpret_cast<uint32_t*>(lanes[4 * line + k % 8 / 2])[k < 8 ? low : high];
    return std::bit_cast<float>(k % 2 ? pair & 0xffff0000 : pair << 16);
  };
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k)
      sums[i] += element(lane / 4, k, i / 2, 2 + i / 2) * element(lane % 4 * 2 + i % 2, k, 4, 5);
  }
  exchange(0);  // the others are still reading these registers
}

void run_grid(const void* kernel, dim3 blocks, dim3 threads, const Work& thread) {
  thread_local const auto own = std::make_unique<Block>();
  block = own.get();
  block->thread = &thread;
  const bool backward = block->backward[kernel] ^= true;
  gridDim = blocks;
  blockDim = threads;
  const size_t count = size_t(blocks.x) * blocks.y;
  for (size_t i = 0; i < count; ++i) {
    const size_t index = backward ? count - 1 - i : i;
    blockIdx = dim3(index % blocks.x, index / blocks.x);
    run_block(backward);
  }
}

}  // namespace emulator

void __syncthreads() { emulator::pause(emulator::State::kAtBlockBarrier); }
