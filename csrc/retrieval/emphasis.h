// The rule for corrected terms, on both devices; see Shard::replaced_tokens.
#pragma once

#include "backend/portable.h"

namespace knnmt {

// The share of its true distance at which a correction within reach is seen.
constexpr float kCorrectionDistanceShare = 0.02f;

// `usual` is the token of the nearest other neighbour, or -1.
KNNMT_PORTABLE bool correction_applies(int32_t usual, int32_t replaced, int32_t token) {
  return usual == replaced || usual == token;
}

}  // namespace knnmt
