#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/bench.h"
#include "base/random.h"

namespace lockstep::test {
namespace {

using enum Bench::Role;

// A Sample op on `rows` rows of logits, which have a long upper tail as a model's do.
class Sampler {
 public:
  Sampler(const Platform& platform, int32_t rows, int32_t vocab_size, int32_t shards = 1,
          float logit_scale = 1)
      : bench_(platform, fmt::format("{} tokens in {} shards", vocab_size, shards),
               {decodes(rows)}),
        width_(round_up(ceil_div(vocab_size, shards), platform.device == Device::kCpu ? 1 : 8)),
        logits_(
            bench_.activation(kInput, "logits", shards * width_, {Rows::kSamples, DType::kF32})) {
    const BufferId out = bench_.activation(kOutput, "tokens", 1, {Rows::kSamples, DType::kI32});
    bench_.add("sample", op::Sample{logits_, out, shards, vocab_size, logit_scale});
    std::ranges::fill(bench_[logits_].values, NAN);
    for (int32_t s = 0; s < rows; ++s) {
      row(s).noise_key = sampling_key(7, s);
      for (Token t = 0; t < vocab_size; ++t) logit(s, t) = -1.2F * std::log(random_unit(s, t)) - 3;
    }
  }

  Batch& batch() { return bench_.batches()[0]; }
  SampleRow& row(int32_t s) { return batch().samples[s]; }
  float& logit(int32_t s, Token t) {
    return bench_[logits_].values[(t / width_ * batch().extents.samples + s) * width_ + t % width_];
  }
  void edit(int32_t s, const std::vector<LogitEdit>& edits) {
    row(s).first_edit = static_cast<int32_t>(batch().edits.size());
    row(s).edit_count = static_cast<int32_t>(edits.size());
    batch().edits.insert(batch().edits.end(), edits.begin(), edits.end());
  }
  std::vector<ScoredToken> check() { return bench_.check(batch()).samples; }
  std::vector<ScoredToken> run(bool replay) {
    bench_.prepare(batch());
    bench_.submit(batch(), replay);
    return bench_.collect().samples;
  }

 private:
  Bench bench_;
  int64_t width_;
  BufferId logits_;
};

// Steps through the combinations of settings as `s` grows.
void vary(SampleRow& row, int32_t s) {
  const auto pick = [](auto index, std::initializer_list<float> values) {
    return values.begin()[index % values.size()];
  };
  row.temperature = pick(s, {1, 0.7F, 0, 2.5F, 0.05F});
  row.top_k = static_cast<int32_t>(pick(random_bits(1, s), {0, 0, 1, 3, 40, 2000, 1e6F}));
  row.top_p = pick(random_bits(2, s), {1, 1, 0.93F, 0.47F, 1e-3F});
  row.min_p = pick(random_bits(3, s), {0, 0, 0, 0.02F, 0.4F, 1});
  row.top_logprobs = static_cast<int32_t>(pick(s, {kMaxTopLogprobs, -1, 0, 3}));
}

TEST_P(Ops, SampleWithFilters) {
  struct Case {
    int32_t rows, vocab_size, shards;
    float logit_scale;
  };
  for (const Case c : {Case{300, 50, 1, 1},
                       {100, 1003, 3, 0.5F},
                       {40, 5, 4, 1},
                       {1, 49152, 1, 1},
                       {10, 102400, 2, 1}}) {
    Sampler sampler(GetParam(), c.rows, c.vocab_size, c.shards, c.logit_scale);
    for (int32_t s = 0; s < c.rows; ++s) vary(sampler.row(s), s);
    sampler.check();
  }
}

TEST_P(Ops, SampleKeepsTiesAndGreedyTakesTheLowest) {
  Sampler sampler(GetParam(), 120, 3001, 2);
  for (int32_t s = 0; s < 120; ++s) {
    vary(sampler.row(s), s);
    for (Token t = 0; t < 3001; ++t) {
      sampler.logit(s, t) = s % 7 == 0 ? -4 : std::min(std::floor(sampler.logit(s, t)), 4.0F);
    }
  }
  sampler.check();
}

TEST_P(Ops, SampleAppliesEditsButScoresWithoutThem) {
  Sampler sampler(GetParam(), 60, 1003, 3, 0.5F);
  for (int32_t s = 0; s < 60; ++s) {
    vary(sampler.row(s), s);
    std::vector<LogitEdit> edits;
    for (Token t = s % 3; t < 1003; t += 1 + s % 3) {
      const float bias = s % 4 == 0 && t > 9 ? -INFINITY : random_weight(s + 100, t);
      edits.push_back({t, 0.5F + 2 * random_unit(s + 200, t), bias});
    }
    if (s % 6 != 1) sampler.edit(s, edits);
  }
  sampler.check();
}

// One token in 1, 2, 30 or all of them, and always the row's own. Every third row has no mask.
bool is_allowed(int32_t s, Token t, int32_t vocab_size) {
  const std::array one_in = {1, 2, 30, INT32_MAX};
  return s % 3 == 2 || t == (vocab_size - 1) / (s + 1) || random_bits(s, t) % one_in[s % 4] == 0;
}

// Gives each row its mask, or else edits that ban the same tokens. Odd rows have biases as well.
void restrict_rows(Sampler& sampler, int32_t vocab_size, bool by_mask) {
  Batch& batch = sampler.batch();
  batch.edits.clear();
  for (int32_t s = 0; s < batch.extents.samples; ++s) {
    std::vector<LogitEdit> edits;
    std::vector<uint32_t> words(mask_words(vocab_size));
    for (Token t = 0; t < vocab_size; ++t) {
      const bool allowed = is_allowed(s, t, vocab_size);
      words[t / 32] |= uint32_t{allowed} << t % 32;
      if (!allowed && !by_mask) {
        edits.push_back({.token = t, .bias = -INFINITY});
      } else if (s % 2 == 1 && t % 7 == 0) {
        edits.push_back({t, 1.5F, 2});
      }
    }
    sampler.edit(s, edits);
    if (!by_mask || s % 3 == 2) continue;
    sampler.row(s).first_mask_word = static_cast<int32_t>(batch.masks.size());
    batch.masks.insert(batch.masks.end(), words.begin(), words.end());
  }
}

TEST_P(Ops, SampleTreatsAMaskAsEditsThatBanTheRest) {
  for (const auto& [rows, vocab_size] : {std::pair{60, 1003}, {5, 49152}}) {
    Sampler sampler(GetParam(), rows, vocab_size, 3);
    for (int32_t s = 0; s < rows; ++s) vary(sampler.row(s), s);
    sampler.run(/*replay=*/true);  // The graph is captured without a mask.
    restrict_rows(sampler, vocab_size, /*by_mask=*/false);
    const std::vector<ScoredToken> expected = sampler.check();
    restrict_rows(sampler, vocab_size, /*by_mask=*/true);
    for (const bool replay : {false, true}) {
      const std::vector<ScoredToken> got = sampler.run(replay);
      for (int32_t s = 0; s < rows; ++s) {
        EXPECT_EQ(wire::encode(got.at(s)), wire::encode(expected[s])) << "row " << s;
        EXPECT_TRUE(is_allowed(s, got[s].token, vocab_size)) << "row " << s;
      }
    }
  }
}

TEST_P(Ops, SampleScoresGivenTokens) {
  Sampler sampler(GetParam(), 20, 1003, 2);
  for (int32_t s = 0; s < 20; ++s) {
    sampler.row(s).given = s * 1002 / 19;
    sampler.row(s).top_logprobs = s;
  }
  sampler.check();
}

TEST_P(Ops, SampleReportsRowsThatAreNotFinite) {
  Sampler sampler(GetParam(), 30, 5000, 2);
  for (int32_t s = 0; s < 30; ++s) {
    vary(sampler.row(s), s);
    sampler.logit(s, s * 4999 / 29) = s % 3 == 0 ? NAN : s % 3 == 1 ? -INFINITY : INFINITY;
  }
  const std::vector<ScoredToken> samples = sampler.check();
  EXPECT_EQ(std::ranges::count(samples, kNoToken, &ScoredToken::token), 20);
}

TEST_P(Ops, SampleFollowsTheDistribution) {
  constexpr int32_t kDraws = 2000;
  const std::vector<double> shares = {0.05, 0.4, 0.02, 0.25, 0.13, 0.15};
  Sampler sampler(GetParam(), kDraws, 6);
  for (int32_t s = 0; s < kDraws; ++s) {
    sampler.row(s).temperature = 2;
    for (Token t = 0; t < 6; ++t) sampler.logit(s, t) = static_cast<float>(2 * std::log(shares[t]));
  }
  const std::vector<ScoredToken> samples = sampler.check();
  double chi_square = 0;
  for (Token t = 0; t < 6; ++t) {
    const double expected = kDraws * shares[t];
    chi_square +=
        std::pow(std::ranges::count(samples, t, &ScoredToken::token) - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, 20.5);  // The 99.9th percentile at five degrees of freedom.
}

}  // namespace
}  // namespace lockstep::test
