// From logits and neighbours to the tokens that a hypothesis may go on with.
#pragma once

#include "backend/ops.h"

namespace knnmt::cpu {

void select_row(const SelectOp& op, int row);
void average_row(const AverageOp& op, int row);

}  // namespace knnmt::cpu
