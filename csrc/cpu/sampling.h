// Drawing one token from a row's mixed distribution.
#pragma once

#include "cpu/distribution.h"

namespace knnmt::cpu {

// `logits` are the distribution's own, and are overwritten.
Candidate draw_token(const Distribution& distribution, const Beam& beam, int hypothesis,
                     float* logits, int vocabulary);

}  // namespace knnmt::cpu
