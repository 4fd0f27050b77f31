// The ops of speculation, and attention over chains of drafts.
#include "backend/attention_cases.h"
#include "backend/compare.h"
#include "base/random.h"

namespace lockstep::test {
namespace {

template <class Shape>
void check_chains(const Platform& platform, const Shape& shape, int32_t stride) {
  // Chains end just before, on and just after the edges of tiles. A worker of a GPU may then have
  // only keys that the first tokens of a chain do not see.
  const Work work = {{0, stride},   {64 - stride, stride}, {65 - stride, stride}, {63, stride},
                     {127, stride}, {64, stride},          {300, stride},         kPadding};
  const Work limits = room_for_chains(work, stride);
  Bench bench(platform, fmt::format("{} heads in chains of {}", shape.heads, stride), {limits});
  const BufferId out = bench.output(shape.out_cols(), kAttentionRoundings);
  bench.add("place", op::PlaceChains{bench.state("positions", std::ssize(limits), 1)});
  bench.add("attention", attention(bench, shape, bench.input(shape.in_cols()), out));
  const Batch full = make_chains(work, stride, 1, platform.page_size);
  bench.check(full, /*replay=*/true);

  // The same graph, with chains cut short. Their first tokens see what they saw before.
  Matrix want = bench.read(out, full.extents.tokens);
  Batch cut = full;
  for (Chain& chain : cut.chains) {
    chain.length = std::min(chain.length, 1 + chain.slot % stride);
    for (int32_t row = chain.first_row + chain.length; row < chain.first_row + stride; ++row) {
      cut.cache_rows[row] = -1;
      cut.sequences[row].context = 0;
    }
  }
  bench.prepare(cut);
  bench.submit(cut, /*replay=*/true);
  bench.collect();
  Matrix got = bench.read(out, full.extents.tokens);
  for (int64_t row = 0; row < want.rows(); ++row) {
    if (cut.cache_rows[row] < 0) std::copy_n(want[row], want.cols, got[row]);
  }
  EXPECT_EQ(compare_values(got, want, want.rows(),
                           {platform.activations, platform.activations, kAttentionRoundings}),
            "");
}

TEST_P(LargeOps, EachDraftAttendsToTheTokensBeforeIt) {
  check_chains(GetParam(), GqaShape{4, 2, 64}, 4);
  check_chains(GetParam(), MlaShape{2}, 4);
  check_chains(GetParam(), MlaShape{16}, 4);
  check_chains(GetParam(), MlaShape{5}, 8);
  check_chains(GetParam(), MlaShape{40}, 2);
  Platform fp8 = GetParam();
  fp8.cache = DType::kF8E4M3;
  check_chains(fp8, MlaShape{16}, 3);
}

// A model that draws its next token from two, by the noise of the position alone. Its drafter is
// the same but after every seventh token.
class CoinModel {
 public:
  static constexpr Token kTokens = 64;
  static constexpr int32_t kRounds = 2;
  static constexpr int32_t kStride = 1 + kRounds;
  static constexpr int32_t kChains = 3;  // The last is padding.
  static constexpr int32_t kSlots = kChains * kStride;
  static constexpr int32_t kPositions = 64;

  static Token next(Token token, uint64_t seed, int32_t position) {
    const uint64_t key = sampling_key(seed, position);
    const Token heads = (5 * token + 3) % kTokens;
    return random_unit(key, heads) > random_unit(key, heads ^ 1) ? heads : heads ^ 1;
  }
  static Token draft(Token token, uint64_t seed, int32_t position) {
    return next(token % 7 == 0 ? token + 1 : token, seed, position);
  }

  explicit CoinModel(const Platform& platform)
      : page_size_(platform.page_size), bench_(platform, "", {decodes(kSlots, kPositions)}) {
    const BufferId table = bench_.matrix(kTokens, kTokens);
    const BufferId hidden = bench_.output(kTokens);
    const BufferId picked = bench_.output(kTokens, 0, Rows::kSamples);
    const BufferId logits =
        bench_.activation(Bench::Role::kScratch, "logits", kTokens, {Rows::kSamples, DType::kF32});
    const BufferId tokens =
        bench_.activation(Bench::Role::kOutput, "tokens", 1, {Rows::kSamples, DType::kI32});
    const BufferId last_tokens = bench_.last_tokens(kSlots * kStride);
    const BufferId positions = bench_.state("positions", kSlots, 1);
    const auto predict = [&](BufferId head, int32_t round) {
      bench_.add("pick", op::PickSamples{hidden, picked}, round);
      bench_.add("head", op::Linear{picked, head, logits}, round);
      bench_.add("sample", op::Sample{logits, tokens, 1, kTokens}, round);
    };
    std::ranges::fill(bench_[table].values, 0.0F);
    for (Token t = 0; t < kTokens; ++t) bench_[table][t][t] = 1;
    const BufferId drafter = head(true);
    bench_.add("place", op::PlaceChains{positions});
    bench_.add("embed", op::Embed{table, last_tokens, hidden});
    predict(head(false), 0);
    bench_.add("accept", op::Accept{tokens, last_tokens, positions});
    bench_.add("embed", op::Embed{table, tokens, hidden, 0, 1, /*next=*/true});
    for (int32_t round = 1; round <= kRounds; ++round) {
      if (round > 1) bench_.add("embed", op::Embed{table, last_tokens, hidden}, round);
      predict(drafter, round);
      bench_.add("keep", op::KeepTokens{tokens, last_tokens}, round);
    }
  }

  // The host knows the first token, and afterwards neither tokens nor positions.
  void submit(int64_t step, bool replay) {
    const Span anywhere{kPositions - kStride, kStride};
    Batch batch = make_chains({anywhere, anywhere, kPadding}, kStride, step, page_size_);
    batch.draft_rounds.resize(kRounds,
                              {.shape_class = ShapeClass::kDecode, .extents = {kChains, kChains}});
    for (int32_t row = 0; row < kSlots; ++row) {
      Chain& chain = batch.chains[row / kStride];
      chain.seed = chain.slot;
      batch.next_tokens.push_back(~row);
      if (chain.length == 0) continue;
      if (step == 1) chain.length = 1;
      batch.tokens[row] = step == 1 ? 11 : ~draft_slot(chain.slot, row % kStride, kSlots);
      batch.positions[row] = 0;
      batch.samples[row].temperature = 1;
      batch.samples[row].noise_key = sampling_key(chain.seed, 1);
    }
    bench_.submit(batch, replay);
  }

  StepOutput collect() { return bench_.collect(); }

 private:
  BufferId head(bool errs) {
    const BufferId weight = bench_.matrix(kTokens, kTokens);
    std::ranges::fill(bench_[weight].values, 0.0F);
    for (Token t = 0; t < kTokens; ++t) {
      const Token heads = (5 * (errs && t % 7 == 0 ? t + 1 : t) + 3) % kTokens;
      bench_[weight][heads][t] = bench_[weight][heads ^ 1][t] = 64;
    }
    return weight;
  }

  int32_t page_size_;
  Bench bench_;
};

// Follows one chain through the outputs of the steps.
struct ExpectedChain {
  int32_t index = 0;
  Token token = 11;
  int32_t position = 0;
  std::vector<Token> drafts;

  // Returns how many drafts were accepted.
  int32_t check(const StepOutput& output) {
    int32_t accepted = 0;
    for (;; ++accepted) {
      token = CoinModel::next(token, index, ++position);
      EXPECT_EQ(output.samples.at(index * CoinModel::kStride + accepted).token, token);
      if (accepted == std::ssize(drafts) || drafts[accepted] != token) break;
    }
    EXPECT_EQ(output.accepted.at(index), accepted);
    drafts.clear();
    for (int32_t round = 0; round < CoinModel::kRounds; ++round) {
      drafts.push_back(
          CoinModel::draft(round == 0 ? token : drafts.back(), index, position + 1 + round));
      EXPECT_EQ(output.drafts.at(round * CoinModel::kChains + index), drafts.back());
    }
    return accepted;
  }
};

TEST_P(Ops, DraftsAndPositionsStayOnTheDeviceBetweenSteps) {
  constexpr int64_t kSteps = 20;
  for (const bool replay : {false, true}) {
    CoinModel model(GetParam());
    std::array<ExpectedChain, 2> chains = {{{0}, {1}}};
    std::array<int, CoinModel::kStride> outcomes = {};
    model.submit(1, replay);
    for (int64_t step = 2; step <= kSteps + 1; ++step) {
      if (step <= kSteps) model.submit(step, replay);
      const StepOutput output = model.collect();
      for (ExpectedChain& chain : chains) ++outcomes.at(chain.check(output));
      ASSERT_FALSE(HasFailure()) << "step " << step - 1 << (replay ? ", replayed" : "");
    }
    EXPECT_EQ(std::ranges::count(outcomes, 0), 0);
  }
}

TEST_P(Ops, PickSamplesCopiesFloat32) {
  Bench bench(GetParam(), "", {{{3, 1}, {0, 5}, {0, 9}}});
  const BufferId in = bench.activation(Bench::Role::kInput, "in", 136, {.dtype = DType::kF32});
  bench.add("pick", op::PickSamples{in, bench.activation(Bench::Role::kOutput, "out", 136,
                                                         {Rows::kSamples, DType::kF32})});
  bench.check_all();
}

}  // namespace
}  // namespace lockstep::test
