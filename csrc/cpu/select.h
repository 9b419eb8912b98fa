// From logits and neighbours to the tokens that a hypothesis may go on with.
#pragma once

#include "backend/ops.h"
#include "cpu/distribution.h"

namespace knnmt::cpu {

// `logits` stand in for the row's of `op`. They may be of the `count` tokens in `listed` alone,
// except when sampling.
void select_row(const SelectOp& op, int row, float* logits, int count, Listed listed = {});
void average_row(const AverageOp& op, int row);

}  // namespace knnmt::cpu
