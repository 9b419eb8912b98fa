// A cheap estimate of the output layer that tells which few logits are worth computing.
//
// knnmt/screening.py fits it. The estimate is a product of two thin matrices; tokens within a
// margin of its best, and those that the search or the neighbours name, get their real logits.
#pragma once

#include "cpu/linear.h"

namespace knnmt {

class Screen {
 public:
  struct Settings {
    // In nats, falling. A row takes the first that leaves it at most `most_tokens`, or the last.
    std::vector<float> margins;
    int most_tokens;
    bool counts_rest;  // whether the other tokens' estimates stay in the softmax's denominator
  };

  // up(down(state)) estimates the logits of `output`, less what its mean row of weights gives.
  Screen(const LinearView& down, const LinearView& up, const LinearView& output, Settings settings);

  // Selects as `Stream::select` does, with `states` [rows, width] in place of `op.logits`.
  void select(const SelectOp& op, const float* states, cpu::Helpers helpers) const;

  int width() const { return down_.inputs; }
  int vocabulary() const { return up_.outputs; }

 private:
  void select_row(const SelectOp& op, int row, const float* state, float* estimates) const;

  cpu::PackedMatrix down_, up_;
  Settings settings_;
  cpu::ColumnBalance balance_;
  Buffer rows_;  // the balanced output layer as int8 [vocabulary, width]
  std::vector<float> scales_, bias_, mean_row_;
};

}  // namespace knnmt
