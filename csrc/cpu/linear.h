// A whole linear layer: norm, quantise by row, and multiply.
#pragma once

#include "backend/team.h"
#include "cpu/matrix.h"

namespace knnmt::cpu {

// Who may take pieces of a kernel: nobody, or the idle threads of a team.
struct Helpers {
  Team* team = nullptr;
  int lane = 0;

  template <class Work>
  void share(int count, int grain, const Work& work) const {
    team ? team->share(lane, count, grain, work) : work(0, count);
  }
};

// `op.matrix` must be a PackedMatrix.
void linear(const LinearOp& op, Helpers helpers = {});

}  // namespace knnmt::cpu
