// Lays a search out as the block that beam.h describes, and reads its results back.
#pragma once

#include <span>

#include "search/job.h"

namespace knnmt {

std::vector<char> make_beam_block(const Request& request, std::span<const int32_t> source_entries);

// The target entries that live hypotheses will read again, in order. Needs a step to have run.
std::vector<int32_t> entries_in_use(const Beam& beam);
std::vector<Output> read_outputs(const Beam& beam);

}  // namespace knnmt
