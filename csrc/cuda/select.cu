// The fused kernel's decoding form: from logits and neighbours to the tokens that a hypothesis may
// go on with. It reads the logits once and, unless it samples, writes no row of probabilities.
#include "cuda/distribution.cuh"
#include "cuda/sampling.cuh"

namespace knnmt::cuda {
namespace {

constexpr int kSelectThreads = 256;

struct Selection {
  Votes votes;
  // The neighbours' tokens, then the model's best, then eos and unk.
  Candidate pool[kMaxNeighbors + 2 * kMaxBeam + 2];
  Candidate heads[kSelectThreads];
  float seconds[kSelectThreads];
  double masses[kSelectThreads];
  Mix mix;
};

// After bans and penalties.
__device__ Candidate admitted(const Row& row, Candidate candidate) {
  if (candidate.token < 0 || is_banned(*row.beam, row.hypothesis, candidate.token))
    return no_candidate();
  return {edited(*row.beam, candidate.token, candidate.log_prob), candidate.token};
}

__device__ void force(Selection& shared, const Softmax<float>& model, const Beam& beam, int token,
                      Candidate* places) {
  const int place = shared.votes.find(beam.rule.k, token);
  const float log_prob = place < 0 ? interpolate(shared.mix.weight, 0, model.log_prob(token))
                                   : shared.pool[place].log_prob;
  places[0] = {fmaxf(edited(beam, token, log_prob), kImpossible), token};
}

__device__ void sample(Selection& shared, const Softmax<float>& model, const Row& row,
                       float* logits, Candidate* places) {
  const Beam& beam = *row.beam;
  const Drawable tokens{logits, model.logits.size, shared.pool, beam.rule.k,
                        beam.rules.top_p > 0 || beam.rules.top_k > 0};
  write_mixed(model, shared.mix.weight, shared.pool, tokens.k, logits);
  __syncthreads();
  for (int i = threadIdx.x; i < tokens.vocabulary; i += kSelectThreads)
    logits[i] = admitted(row, {logits[i], i}).log_prob;
  Votes& votes = shared.votes;
  for (int i = threadIdx.x; i < tokens.k; i += kSelectThreads)
    votes.log_probs[i] = admitted(row, shared.pool[i]).log_prob;
  __syncthreads();
  for (int i = threadIdx.x; i < tokens.k; i += kSelectThreads) {
    int place = tokens.by_id ? 0 : i;
    for (int j = 0; tokens.by_id && j < tokens.k; ++j)
      place += j < i ? votes.tokens[j] <= votes.tokens[i] : votes.tokens[j] < votes.tokens[i];
    shared.pool[place] = {votes.log_probs[i], votes.tokens[i]};
  }
  __syncthreads();
  const Candidate drawn =
      draw(tokens, find_bar(tokens, beam.rules), uniform(beam, row.hypothesis), shared.masses);
  if (threadIdx.x == 0) places[0] = drawn;
}

// A vote only raises a token, so the best lie among the neighbours' and the model's own best.
__device__ void rank(Selection& shared, const Softmax<float>& model, const Row& row, int wanted,
                     Candidate* places) {
  const int k = row.beam->rule.k, size = k + wanted + 2;
  for (int i = threadIdx.x; i < size; i += kSelectThreads) {
    Candidate own = shared.pool[i];
    if (i >= k && own.token >= 0) {
      own.log_prob = interpolate(shared.mix.weight, 0, model.log_prob(own.token));
      if (shared.votes.find(k, own.token) >= 0) own = no_candidate();
    }
    shared.pool[i] = admitted(row, own);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += kSelectThreads) {
    const Candidate own = shared.pool[i];
    if (!(own.log_prob > -kInfinity)) continue;
    int place = 0;
#pragma unroll 8
    for (int j = 0; j < size; ++j) place += outranks(shared.pool[j], own);
    if (place < wanted) places[place] = own;
  }
}

__global__ void __launch_bounds__(kSelectThreads) select_kernel(SelectOp op) {
  __shared__ Selection shared;
  follow_earlier_kernels();
  const size_t index = blockIdx.x;
  const Row row = op.rows.data[index];
  const Beam& beam = *row.beam;
  const SearchRules& rules = beam.rules;
  const int k = beam.rule.k, wanted = candidates_wanted(rules), forced = forced_token(beam);
  float* logits = op.logits + index * op.vocabulary;
  Candidate* places = op.candidates + index * op.candidate_stride;
  for (int i = threadIdx.x; i < wanted; i += kSelectThreads) places[i] = no_candidate();

  const Softmax<float> model(logits, op.vocabulary, row.temperature);
  shared.heads[threadIdx.x] = model.own.best;
  shared.seconds[threadIdx.x] = model.own.second;
  Votes& votes = shared.votes;
  const int found = votes.gather(model, k, [&](int i, float& distance, int32_t& token) {
    distance = op.neighbors.distances[index * op.neighbors.stride + i];
    token = op.neighbors.tokens[index * op.neighbors.stride + i];
  });

  // Two short serial jobs, side by side in two warps.
  if (threadIdx.x == kWarp) {
    float features[kFeatures];
    const float best = model.best.log_prob * model.scale - model.log_total;
    shared.mix = decide(
        beam.rule, {votes.distances, votes.tokens, votes.log_probs, found, best, model.best.token},
        beam.hypotheses(beam.step)[row.hypothesis].mixing, features);
    shared.pool[k + wanted] = {0, rules.eos};
    shared.pool[k + wanted + 1] = {0, rules.unk == rules.eos ? -1 : rules.unk};
  } else if (warp() == 0 && forced < 0 && !rules.sampling) {
    list_best(
        model.logits, shared.heads, shared.seconds, wanted,
        [&](int token) {
          return !is_edited(rules, token) && !is_banned(beam, row.hypothesis, token);
        },
        [&](int place, Candidate candidate) { shared.pool[k + place] = candidate; });
  }
  __syncthreads();

  if (k) votes.count(k, shared.mix, shared.pool);
  if (forced >= 0) {
    if (threadIdx.x == 0) force(shared, model, beam, forced, places);
  } else if (rules.sampling) {
    sample(shared, model, row, logits, places);
  } else {
    rank(shared, model, row, wanted, places);
  }
}

}  // namespace

Launch<SelectOp> select(const SelectOp& op) {
  return {select_kernel, dim3(op.rows.count), kSelectThreads, op, Start::kEarly};
}

}  // namespace knnmt::cuda
