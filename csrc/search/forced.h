// Runs the decoder over given targets, all positions at once: for stores, scores and alignments.
#pragma once

#include "search/workspace.h"

namespace knnmt {

class ForcedPass {
 public:
  explicit ForcedPass(Workspace& workspace) : work_(workspace) {}

  // Fills each job's trace and finishes it.
  void run(const Jobs& jobs);

 private:
  void retrieve(Job& job, const float* keys);
  void score(const Jobs& jobs, Rows rows);

  Workspace& work_;
  Scratch<Row> rows_;
  Scratch<int32_t> entries_;
  Scratch<float> attention_;
};

}  // namespace knnmt
