// Lays a search out as the block that beam.h describes, and reads its results back.
#pragma once

#include <span>

#include "search/job.h"

namespace knnmt {

std::vector<char> make_beam_block(const Request& request, std::span<const int32_t> source_entries);

std::vector<Output> read_outputs(const Beam& beam);

}  // namespace knnmt
