// Drawing one token from a whole row of log-probabilities, by one block.
#pragma once

#include "cuda/best.cuh"

namespace knnmt::cuda {

// The tokens that may be drawn, in the CPU's order, so that a seed gives the same samples. Those
// that only a store can write come first, unless top-k or top-p puts all in order of id.
struct Drawable {
  __device__ int size() const { return vocabulary + k; }

  __device__ Candidate operator[](int i) const {
    const int token = by_id ? i : i - k;
    if (token >= 0 && token < vocabulary) return {log_probs[token], token};
    const Candidate own = voted[by_id ? i - vocabulary : i];
    return own.token >= vocabulary ? own : no_candidate();
  }

  const float* log_probs;
  int vocabulary;
  const Candidate* voted;
  int k;
  bool by_id;
};

// A number that orders candidates as `outranks` does.
__device__ inline uint64_t standing(Candidate candidate) {
  const auto bits = bit_cast<uint32_t>(candidate.log_prob);
  return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(candidate.token);
}

__device__ inline bool reaches(Candidate candidate, uint64_t bar) {
  return candidate.log_prob > -kInfinity && standing(candidate) >= bar;
}

struct Tally {
  __device__ Tally operator+(Tally other) const { return {mass + other.mass, count + other.count}; }

  float mass;
  int count;
};

// The standing that just the top-p or the top-k tokens reach, found bit by bit with no sorting.
// Top-p overrides top-k, as in fairseq.
__device__ inline uint64_t find_bar(const Drawable& tokens, const SearchRules& rules) {
  uint64_t bar = 0;
  if (!tokens.by_id) return bar;
  int enough = tokens.size(), too_few = 0;
  for (uint64_t bit = uint64_t(1) << 63; bit && enough > too_few + 1; bit /= 2) {
    Tally tally{0, 0};
    for (int i = threadIdx.x; i < tokens.size(); i += blockDim.x) {
      if (reaches(tokens[i], bar | bit)) tally = tally + Tally{expf(tokens[i].log_prob), 1};
    }
    tally = across_block(tally, Sum());
    if (rules.top_p > 0 ? tally.mass >= rules.top_p : tally.count >= rules.top_k) {
      bar |= bit;
      enough = tally.count;
    } else {
      too_few = tally.count;
    }
  }
  return bar;
}

// Walks the tokens in order until `fraction` of their probability is passed. Thread 0 gets the
// result. `masses` is shared memory with a place for each thread.
__device__ inline Candidate draw(const Drawable& tokens, uint64_t bar, double fraction,
                                 double* masses) {
  Candidate best = no_candidate();
  for (int i = threadIdx.x; i < tokens.size(); i += blockDim.x) best = Largest()(tokens[i], best);
  best = across_block(best, Largest());
  const auto mass = [&](int i) {
    return i < tokens.size() && reaches(tokens[i], bar) ? expf(tokens[i].log_prob - best.log_prob)
                                                        : 0;
  };
  const int stretch = tokens.size() / blockDim.x + 1;
  double own = 0;
  for (int i = 0; i < stretch; ++i) own += mass(threadIdx.x * stretch + i);
  masses[threadIdx.x] = own;
  double remaining = fraction * across_block(own, Sum());
  if (threadIdx.x != 0 || !(best.log_prob > -kInfinity)) return best;
  unsigned thread = 0;
  while (thread + 1 < blockDim.x && remaining >= masses[thread]) remaining -= masses[thread++];
  for (int i = thread * stretch; i < tokens.size(); ++i) {
    if ((remaining -= mass(i)) < 0) return tokens[i];
  }
  return best;
}

}  // namespace knnmt::cuda
