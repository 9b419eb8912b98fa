#include "cpu/screen.h"

#include <limits>
#include <numeric>

#include "cpu/best.h"
#include "cpu/select.h"

namespace knnmt {
namespace {

using cpu::kernels;

// Their estimates stay in the cache until they are read.
constexpr int kRowsAtOnce = 24;

}  // namespace

Screen::Screen(const LinearView& down, const LinearView& up, const LinearView& output,
               Settings settings)
    : down_({&down, 1}, cpu::Precision::kFloat32),
      up_({&up, 1}, cpu::Precision::kInt8),
      settings_(std::move(settings)),
      balance_(output),
      rows_(cpu::allocate(size_t(output.outputs) * output.inputs)),
      scales_(output.outputs),
      bias_(output.outputs),
      mean_row_(output.inputs) {
  if (down.outputs != up.inputs || down.inputs != output.inputs || up.outputs != output.outputs)
    throw std::invalid_argument("expected a screen of the output layer's shape");
  if (settings_.margins.empty()) throw std::invalid_argument("expected a margin");
  std::vector<float> level(width());
  for (size_t token = 0; token < scales_.size(); ++token) {
    balance_.level_weights(output.weight + token * width(), level.data());
    scales_[token] = kernels().quantize_signed(level.data(), width(),
                                               static_cast<int8_t*>(rows_.get()) + token * width());
    bias_[token] = output.bias ? output.bias[token] : 0;
    if (!settings_.counts_rest) continue;
    for (int i = 0; i < width(); ++i) mean_row_[i] += level[i] / output.outputs;
  }
}

void Screen::select(const SelectOp& op, const float* states, cpu::Helpers helpers) const {
  thread_local cpu::HostScratch<float> thin_scratch, wide_scratch;
  const size_t rank = down_.outputs, stride = vocabulary();
  float* thin = thin_scratch.reserve(op.rows.count * rank);
  float* estimates = wide_scratch.reserve(std::min(op.rows.count, kRowsAtOnce) * stride);
  cpu::linear({&down_, states, op.rows.count, thin}, helpers);
  for (int top = 0; top < op.rows.count; top += kRowsAtOnce) {
    const int count = std::min(kRowsAtOnce, op.rows.count - top);
    cpu::linear({&up_, thin + top * rank, count, estimates}, helpers);
    helpers.share(count, 1, [&](int first, int last) {
      for (int i = first; i < last; ++i)
        select_row(op, top + i, states + size_t(top + i) * width(), estimates + i * stride);
    });
  }
}

void Screen::select_row(const SelectOp& op, int row, const float* state, float* estimates) const {
  thread_local cpu::HostScratch<float> scratch;
  thread_local cpu::HostScratch<int32_t> token_scratch;
  const cpu::Kernels& simd = kernels();
  const Beam& beam = *op.rows.data[row].beam;
  float* query = scratch.reserve(width() + vocabulary());
  float* values = query + width();  // first the blocks' maxima, then the logits
  int32_t* tokens = token_scratch.reserve(vocabulary() + cpu::kBlock);

  // Measured from the best token that may be taken: a banned one could outshine all the others.
  Candidate best;
  simd.block_maxima(estimates, vocabulary(), values);
  cpu::BestList::empty(&best, 1).scan(estimates, vocabulary(), values, [&](int token) {
    return token != beam.rules.unk && !is_banned(beam, op.rows.data[row].hypothesis, token);
  });
  float bar = 0;
  for (const float margin : settings_.margins) {
    bar = std::max(best.log_prob - margin * std::max(1.f, beam.rules.temperature),
                   std::numeric_limits<float>::lowest());
    if (margin == settings_.margins.back() ||
        simd.count_above(estimates, vocabulary(), bar) <= settings_.most_tokens)
      break;
  }
  int count = simd.list_above(estimates, vocabulary(), values, bar, tokens);
  const auto include = [&](int32_t token) {
    int32_t* place = std::lower_bound(tokens, tokens + count, token);
    if (token < 0 || token >= vocabulary() || (place < tokens + count && *place == token)) return;
    std::copy_backward(place, tokens + count, tokens + count + 1);
    *place = token;
    ++count;
  };
  include(beam.rules.eos);
  include(forced_token(beam));
  for (int i = 0; i < beam.rule.k; ++i) include(op.neighbors.from_row(row).tokens[i]);

  balance_.scale_inputs(state, query);
  cpu::Listed listed{tokens};
  if (settings_.counts_rest) {
    for (int i = 0; i < count; ++i) estimates[tokens[i]] = -kInfinity;
    const float scale = 1 / op.rows.data[row].temperature;
    const float shared = std::transform_reduce(query, query + width(), mean_row_.begin(), 0.f);
    listed.log_rest =
        (bar + shared) * scale + logf(simd.rough_sum_exp(estimates, vocabulary(), bar, scale));
  }
  simd.dot_rows(query, static_cast<const int8_t*>(rows_.get()), width(), tokens, count, values);
  for (int i = 0; i < count; ++i) values[i] = values[i] * scales_[tokens[i]] + bias_[tokens[i]];
  cpu::select_row(op, row, values, count, listed);
}

}  // namespace knnmt
