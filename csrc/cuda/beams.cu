// Beam bookkeeping on the device: a block for each search runs search/advance.h.
#include "cuda/block.cuh"
#include "search/advance.h"

namespace knnmt::cuda {
namespace {

constexpr int kListingWarps = 8;

__global__ void list_rows_kernel(ListRowsOp op) {
  follow_earlier_kernels();
  const ActiveBeam active = op.beams.data[blockIdx.x];
  for (int i = warp(); i < active.beam->live; i += kListingWarps) {
    const int row = active.first_row + i;
    list_row(*active.beam, i, op.entries[row], op.rows[row], lane(), kWarp);
  }
}

// One thread each: searches in one warp would take different branches, and so run in turn.
__global__ void advance_kernel(AdvanceOp op) {
  __shared__ Extension ranked[2 * kMaxBeam];
  follow_earlier_kernels();
  const ActiveBeam active = op.beams.data[blockIdx.x];
  advance_beam(*active.beam, op.candidates + size_t(active.first_row) * op.stride, op.stride,
               ranked);
  op.live[blockIdx.x] = active.beam->live;
}

}  // namespace

Launch<ListRowsOp> list_rows(const ListRowsOp& op) {
  return {list_rows_kernel, dim3(op.beams.count), kListingWarps * kWarp, op, Start::kEarly};
}

Launch<AdvanceOp> advance(const AdvanceOp& op) {
  return {advance_kernel, dim3(op.beams.count), 1, op, Start::kEarly};
}

}  // namespace knnmt::cuda
