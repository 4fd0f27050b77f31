#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <span>

#include "backend/cpu/ops.h"
#include "base/random.h"

// Filters and the draw work on odds, exp((logit - best) / temperature), where the best token has 1.
namespace lockstep::cpu {
namespace {

struct Arrays {
  std::span<float> logits;
  std::span<float> odds;

  Arrays(Arena& arena, size_t vocab_size)
      : logits(arena.take(vocab_size), vocab_size), odds(arena.take(vocab_size), vocab_size) {}
};

void gather_logits(const Context& context, const op::Sample& op, int64_t sample, float* out) {
  const int64_t width = context.cols(op.logits) / op.shards;
  const float scale = op.logit_scale;
  for (int64_t shard = 0; shard * width < op.vocab_size; ++shard) {
    const float* in = context.row(op.logits) + (shard * context.rows(op.out) + sample) * width;
    const Range tokens = piece(op.vocab_size, width, shard);
    for (int64_t i = 0; i < tokens.size(); ++i) out[tokens.begin + i] = scale * in[i];
  }
}

// Fills `top` with the largest logits in order; the lower token goes first on a tie.
void find_top(std::span<const float> logits, std::span<TokenValue> top) {
  size_t found = 0;
  for (Token t = 0; t < std::ssize(logits) && !top.empty(); ++t) {
    if (found == top.size() && logits[t] <= top.back().value) continue;
    found = std::min(found + 1, top.size());
    size_t place = found - 1;
    for (; place > 0 && top[place - 1].value < logits[t]; --place) top[place] = top[place - 1];
    top[place] = {t, logits[t]};
  }
}

double sum_of(std::span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

// Copies the odds of at least `least` to the front of `to`, which may be where they are.
std::span<float> keep(std::span<const float> odds, float least, float* to) {
  size_t count = 0;
  for (const float value : odds) {
    to[count] = value;
    count += value >= least ? 1 : 0;
  }
  return {to, count};
}

// Moves the `count` largest to the front, and returns the smallest of them.
float select(std::span<float> values, size_t count) {
  std::ranges::nth_element(values, values.begin() + count - 1, std::greater());
  return values[count - 1];
}

// Selection is slow on a whole vocabulary. So this sums the odds by their leading bits, keeps only
// those that begin like the one at which the largest reach `mass`, and takes the larger off `mass`.
std::span<float> near_edge(std::span<float> odds, double& mass) {
  constexpr auto kBinOf = [](float value) { return std::bit_cast<uint32_t>(value) >> 19; };
  std::array<double, kBinOf(1) + 1> sums{};
  uint32_t lowest = kBinOf(1);
  for (const float value : odds) {
    sums[kBinOf(value)] += value;
    lowest = std::min(lowest, kBinOf(value));
  }
  uint32_t edge = kBinOf(1);
  for (; edge > lowest && sums[edge] < mass; --edge) mass -= sums[edge];
  return odds.first(odds.size() - std::ranges::remove_if(odds, [&](float v) {
                                    return kBinOf(v) != edge;
                                  }).size());
}

// The smallest of the fewest largest `odds` that add up to `mass`, by halving. It overwrites them.
float nucleus_edge(std::span<float> odds, double mass) {
  odds = near_edge(odds, mass);
  while (odds.size() > 1) {
    const size_t half = odds.size() / 2;
    select(odds, half);
    const double upper = sum_of(odds.first(half));
    odds = upper >= mass ? odds.first(half) : odds.subspan(half);
    if (upper < mass) mass -= upper;
  }
  return odds[0];
}

// The least odds that pass the filters. `total` is their sum, and `spare` has room for all.
float cutoff(std::span<const float> odds, double total, const SampleRow& row, float* spare) {
  float least = 0;
  if (row.top_k > 0 && row.top_k < std::ssize(odds)) {
    least = select(keep(odds, 0, spare), row.top_k);
    odds = keep(odds, least, spare);
    total = sum_of(odds);
  }
  if (row.top_p < 1) {
    // All the odds below this together are less than what the nucleus leaves out.
    const auto negligible = static_cast<float>(0.5 * (1 - row.top_p) * total / odds.size());
    least = nucleus_edge(keep(odds, negligible, spare), row.top_p * total);
  }
  return std::max(least, row.min_p);
}

// The largest logit - log(-log(u)) is the largest odds / -log(u). Since -log(u) >= 1 - u, nearly
// every token is seen to lose without a logarithm.
Token draw(std::span<const float> odds, float least, uint64_t key) {
  Token winner = 0;
  double best = 0;
  for (Token t = 0; t < std::ssize(odds); ++t) {
    const double unit = random_unit(key, t);
    if (odds[t] <= best * (1 - unit) || odds[t] < least) continue;
    const double ratio = odds[t] / -std::log(unit);
    if (ratio > best) winner = t;
    best = std::max(best, ratio);
  }
  return winner;
}

void apply_mask(const uint32_t* words, std::span<float> logits) {
  for (size_t t = 0; t < logits.size(); ++t) {
    logits[t] = (words[t / 32] >> t % 32 & 1) != 0 ? logits[t] : -INFINITY;
  }
}

// Overwrites both arrays.
Token choose(const Context& context, const SampleRow& row, const Arrays& arrays) {
  const auto [logits, odds] = arrays;
  for (const LogitEdit& edit :
       std::span(context.batch->edits).subspan(row.first_edit, row.edit_count)) {
    float& logit = logits[edit.token];
    // An extreme penalty must not make a finite logit infinite.
    logit = std::min(logit > 0 ? logit / edit.penalty : logit * edit.penalty, FLT_MAX) + edit.bias;
  }
  if (row.first_mask_word >= 0) apply_mask(&context.batch->masks[row.first_mask_word], logits);
  const float best = context.kernels.largest(logits.data(), std::ssize(logits));
  if (!std::isfinite(best)) return 0;  // Every token was ruled out.
  if (row.temperature == 0)
    return static_cast<Token>(std::ranges::find(logits, best) - logits.begin());
  const double total = context.kernels.exponentiate(
      logits.data(), best, std::min(1 / row.temperature, FLT_MAX), odds.data(), std::ssize(odds));
  return draw(odds, cutoff(odds, total, row, logits.data()), row.noise_key);
}

// `result.top` already has its size.
void sample_row(const Context& context, const op::Sample& op, int64_t s, const Arrays& arrays,
                ScoredToken& result) {
  const SampleRow& row = context.batch->samples[s];
  float* logits = arrays.logits.data();
  gather_logits(context, op, s, logits);
  const float best = context.kernels.largest(logits, op.vocab_size);
  if (!std::isfinite(best)) {
    result = {.token = kNoToken};
    return;
  }
  result.token = row.given == kNoToken ? choose(context, row, arrays) : row.given;
  if (row.top_logprobs < 0) return;

  gather_logits(context, op, s, logits);
  const double normaliser = best + std::log(context.kernels.exponentiate(
                                       logits, best, 1, arrays.odds.data(), op.vocab_size));
  result.logprob = static_cast<float>(logits[result.token] - normaliser);
  find_top(arrays.logits, result.top);
  for (TokenValue& entry : result.top) entry.value = static_cast<float>(entry.value - normaliser);
}

}  // namespace

void prepare(Context& context, const op::Sample& op) {
  context.require_float32({op.logits});
  context.thread_scratch.reserve<Arrays>(op.vocab_size);
}

void run(Context& context, const op::Sample& op) {
  std::vector<ScoredToken>& results = context.output.samples;
  results.resize(context.rows(op.out));
  for (size_t s = 0; s < results.size(); ++s) {
    results[s].top.resize(std::clamp(context.batch->samples[s].top_logprobs, 0, op.vocab_size));
  }
  context.for_each_row(std::ssize(results), op.vocab_size, [&](int64_t s, int thread) {
    sample_row(context, op, s, context.thread_scratch.get<Arrays>(thread, op.vocab_size),
               results[s]);
    *context.row<Token>(op.out, s) = std::max(results[s].token, 0);
  });
}

}  // namespace lockstep::cpu
