// A cheap estimate of the output layer that tells which few logits are worth computing.
//
// knnmt/screening.py fits it. The estimate is a product of two thin matrices; tokens within a
// margin of its best, and those that the search or the neighbours name, get their real logits.
#pragma once

#include "cpu/linear.h"

namespace knnmt {

class Screen {
 public:
  // estimate = up(down(state)), for the layer `output`.
  Screen(const LinearView& down, const LinearView& up, float margin, const LinearView& output);

  // Selects as `Stream::select` does, with `states` [rows, width] in place of `op.logits`.
  void select(const SelectOp& op, const float* states, cpu::Helpers helpers) const;

  int width() const { return down_.inputs; }
  int vocabulary() const { return up_.outputs; }

 private:
  void select_row(const SelectOp& op, int row, const float* state, const float* estimates) const;

  cpu::PackedMatrix down_, up_;
  float margin_;
  cpu::ColumnBalance balance_;
  Buffer rows_;  // the balanced output layer as int8 [vocabulary, width]
  std::vector<float> scales_, bias_;
};

}  // namespace knnmt
