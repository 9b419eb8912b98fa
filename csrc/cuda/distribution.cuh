// One row's mixed distribution, worked out by one block. Both forms of the fused kernel use it.
#pragma once

#include "cuda/best.cuh"

namespace knnmt::cuda {

// The model's side: logits, and what turns one into a log-probability.
template <class Element>
struct Softmax {
  // One pass over the logits, unless they are `normalized`.
  __device__ Softmax(const Element* data, int vocabulary, float temperature,
                     bool normalized = false)
      : logits(data, vocabulary), scale(1 / temperature) {
    if (normalized) return;
    own = summarize<true>(logits, scale);
    best = across_block(own.best, Largest());
    const float sum = own.sum * __expf((own.best.log_prob - best.log_prob) * scale);
    log_total = best.log_prob * scale + logf(across_block(sum, Sum()));
  }

  __device__ float log_prob(int token) const {
    return token < logits.size ? widen(logits.data[token]) * scale - log_total : -kInfinity;
  }

  // The log-probabilities of tokens that have no vote. `output` may be the logits.
  __device__ void write(float weight, float* output) const {
    const float shift = log1pf(-weight) - log_total;
    const bool aligned = uintptr_t(output + logits.head) % 16 == 0;
    // Backward, since the end of the row is likeliest to be in the cache still.
    logits.template for_slice<true>(threadIdx.x, [&](int first, auto part) {
      constexpr int kCount = sizeof part / sizeof(Element);
      const auto value = [&](int i) { return widen(part.values[i % kCount]) * scale + shift; };
      if (kCount > 1 && aligned) {
#pragma unroll
        for (int i = 0; i < kCount; i += 4) {
          __stcs(reinterpret_cast<float4*>(output + first + i),
                 make_float4(value(i), value(i + 1), value(i + 2), value(i + 3)));
        }
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) output[first + i] = value(i);
      }
    });
  }

  Scores<Element> logits;
  float scale, log_total = 0;
  Candidate best = no_candidate();  // a logit
  SliceSummary<true> own;           // this thread's
};

// The neighbours' side, in shared memory.
struct Votes {
  // Takes neighbour i from read(i, distance, token), and returns how many are not missing.
  template <class Element, class Read>
  __device__ int gather(const Softmax<Element>& model, int k, const Read& read) {
    int found = 0;
    for (int i = threadIdx.x; i < k; i += blockDim.x) {
      float distance;
      int32_t token;
      read(i, distance, token);
      const bool missing = token < 0 || !(fabsf(distance) < kInfinity);
      distances[i] = missing ? kInfinity : distance;
      tokens[i] = missing ? -1 : token;
      log_probs[i] = missing ? -kInfinity : model.log_prob(token);
      found += !missing;
    }
    return across_block(found, Sum());
  }

  // The scatter-add. The first neighbour of each token sums that token's votes in order, and gets
  // the token's mixed log-probability in `voted` [k]; the others get no candidate.
  __device__ void count(int k, const Mix& mix, Candidate* voted) {
    float nearest = kInfinity, total = 0;
    for (int i = threadIdx.x; i < k; i += blockDim.x) nearest = fminf(nearest, distances[i]);
    nearest = -across_block(-nearest, Largest());
    for (int i = threadIdx.x; i < k; i += blockDim.x)
      total += shares[i] = tokens[i] < 0 ? 0 : vote(mix, distances[i], nearest);
    total = across_block(total, Sum());
    for (int i = threadIdx.x; i < k; i += blockDim.x) {
      const int32_t token = tokens[i];
      bool is_first = token >= 0;
      float sum = 0;
#pragma unroll 8
      for (int j = 0; j < k; ++j) {
        const bool same = tokens[j] == token;
        sum += same ? shares[j] : 0;
        is_first &= !same || j >= i;
      }
      voted[i] = is_first ? Candidate{interpolate(mix.weight, sum / total, log_probs[i]), token}
                          : no_candidate();
    }
    __syncthreads();
  }

  // The place of a token's first neighbour, or -1.
  __device__ int find(int k, int32_t token) const {
    int place = -1;
#pragma unroll 8
    for (int i = k - 1; i >= 0; --i) place = tokens[i] == token ? i : place;
    return place;
  }

  float distances[kMaxNeighbors], log_probs[kMaxNeighbors], shares[kMaxNeighbors];
  int32_t tokens[kMaxNeighbors];
};

// The dense form, for the model's vocabulary.
template <class Element>
__device__ inline void write_mixed(const Softmax<Element>& model, float weight,
                                   const Candidate* voted, int k, float* output) {
  model.write(weight, output);
  __syncthreads();
  for (int i = threadIdx.x; i < k; i += blockDim.x) {
    if (voted[i].token >= 0 && voted[i].token < model.logits.size)
      output[voted[i].token] = voted[i].log_prob;
  }
}

}  // namespace knnmt::cuda
