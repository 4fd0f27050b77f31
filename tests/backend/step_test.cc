#include <algorithm>

#include "backend/attention_cases.h"
#include "backend/compare.h"
#include "base/random.h"

namespace lockstep::test {
namespace {

using enum Bench::Role;

constexpr int64_t kHidden = 136;

// A whole layer and the head behind it, so that a backend that fuses neighbours does so here.
template <class Shape>
void add_model(Bench& bench, const Shape& shape) {
  const auto scratch = [&](int64_t cols) {
    return bench.activation(kScratch, "scratch", cols, {});
  };
  const auto add_norm = [&](BufferId in, BufferId residual, BufferId out, bool accumulate) {
    bench.add("add_norm",
              op::AddNorm{in, residual, bench.vector(kHidden), out, 1e-6F, 1, accumulate});
    return out;
  };
  const auto linear = [&](BufferId in, int64_t k, BufferId out, int64_t n) {
    bench.add("linear", op::Linear{in, bench.matrix(n, k), out});
    return out;
  };
  // What passes through scratch buffers meets their roundings as well as attention's own.
  const int roundings = 2 * kAttentionRoundings;
  const BufferId residual = bench.activation(kOutput, "residual", kHidden,
                                             {.dtype = DType::kF32, .roundings = roundings});
  BufferId x = add_norm(bench.input(kHidden), residual, bench.output(kHidden), false);
  const BufferId qkv = linear(x, kHidden, scratch(shape.in_cols()), shape.in_cols());
  const BufferId mixed = scratch(shape.out_cols());
  bench.add("attention", attention(bench, shape, qkv, mixed));
  x = linear(mixed, shape.out_cols(), scratch(kHidden), kHidden);
  x = add_norm(x, residual, bench.output(kHidden, roundings), true);

  const BufferId experts = bench.activation(kOutput, "experts", 2, {.dtype = DType::kI32});
  const BufferId weights = bench.activation(kOutput, "weights", 2, {.dtype = DType::kF32});
  bench.add("route", op::Route{x, bench.matrix(8, kHidden), {}, experts, weights});
  const BufferId moe = scratch(kHidden);
  bench.add("experts", op::Experts{x, experts, weights, bench.mlp(kHidden, 88, 8),
                                   bench.mlp(kHidden, 176), moe, 0, 8});
  x = add_norm(moe, residual, bench.output(kHidden, roundings), true);

  const BufferId picked = bench.output(kHidden, 0, Rows::kSamples);
  bench.add("pick", op::PickSamples{x, picked});
  linear(picked, kHidden, bench.activation(kOutput, "logits", 200, {Rows::kSamples, DType::kF32}),
         200);
}

void check_models(const Platform& platform, const std::vector<Work>& steps, bool replay) {
  Bench gqa(platform, "GQA layer", steps);
  add_model(gqa, GqaShape{4, 2, 64});
  gqa.check_all(replay);
  Bench mla(platform, "MLA layer", steps);
  add_model(mla, MlaShape{2});
  mla.check_all(replay);
}

TEST_P(Ops, Layer) {
  check_models(GetParam(),
               {decodes(1, 70), decodes(3, 5, 60), decodes(17, 0, 3), {{9, 1}, {0, 70}, {64, 30}}},
               /*replay=*/false);
}

TEST_P(Ops, GraphServesOtherContexts) {
  check_models(GetParam(), {{kPadding}, decodes(1, 3), decodes(1, 1500)}, /*replay=*/true);
  check_models(GetParam(),
               {Work(4, kPadding), decodes(4, 0, 64), {{1100, 1}, {2, 1}, kPadding, kPadding}},
               /*replay=*/true);
}

// A model whose next token is always 5 * token + 3, run with two steps in flight.
void check_kept_tokens(const Platform& platform, bool replay) {
  constexpr Token kVocabulary = 64;
  const auto next = [](Token token) { return (5 * token + 3) % kVocabulary; };
  Bench bench(platform, "", std::vector<Work>(5, decodes(3)));
  const BufferId table = bench.matrix(kVocabulary, kVocabulary);
  const BufferId head = bench.matrix(kVocabulary, kVocabulary);
  for (Token t = 0; t < kVocabulary; ++t) bench[table][t][t] = bench[head][next(t)][t] = 50;
  const BufferId last_tokens = bench.last_tokens(3);
  const BufferId hidden = bench.output(kVocabulary);
  const BufferId picked = bench.output(kVocabulary, 0, Rows::kSamples);
  const BufferId logits =
      bench.activation(kScratch, "logits", kVocabulary, {Rows::kSamples, DType::kF32});
  const BufferId tokens = bench.activation(kOutput, "tokens", 1, {Rows::kSamples, DType::kI32});
  bench.add("embed", op::Embed{table, last_tokens, hidden});
  bench.add("pick", op::PickSamples{hidden, picked});
  bench.add("head", op::Linear{picked, head, logits});
  bench.add("sample", op::Sample{logits, tokens, 1, kVocabulary});
  bench.add("keep", op::KeepTokens{tokens, last_tokens});

  std::vector<std::vector<Token>> expected;
  std::vector<std::vector<Token>> got;
  const auto collect = [&] {
    got.emplace_back();
    for (const ScoredToken& sample : bench.collect().samples) got.back().push_back(sample.token);
  };
  std::vector<Token> kept = {11, 0, 40};
  for (const Batch& planned : bench.batches()) {
    // Slots 0 and 2 swap rows in every step, and the last row has no slot.
    Batch batch = planned;
    expected.emplace_back();
    for (int32_t row = 0; row < 2; ++row) {
      const int32_t slot = (row + batch.step) % 2 == 0 ? 0 : 2;
      batch.tokens[row] = batch.step == 1 ? kept[slot] : ~slot;
      batch.samples[row].slot = slot;
      expected.back().push_back(kept[slot] = next(kept[slot]));
    }
    expected.back().push_back(next(batch.tokens[2] = static_cast<Token>(batch.step)));
    bench.submit(batch, replay);
    if (batch.step > 1) collect();
  }
  collect();
  EXPECT_EQ(got, expected) << (replay ? "replayed" : "enqueued");
  EXPECT_EQ(bench.read(last_tokens, 3).values, std::vector<float>(kept.begin(), kept.end()));
}

TEST_P(Ops, TokensStayOnTheDeviceBetweenSteps) {
  check_kept_tokens(GetParam(), /*replay=*/false);
  check_kept_tokens(GetParam(), /*replay=*/true);
}

TEST_P(Ops, ProgressNamesTheOpLastBegun) {
  Bench bench(GetParam(), "", {decodes(2), decodes(2)});
  const BufferId out = bench.output(8);
  bench.add("zero", op::Zero{out});
  bench.add("reduce", op::Start{.group = {0}, .in = out, .out = out});
  bench.add("reduce", op::Finish{1});
  for (Batch& batch : bench.batches()) {
    bench.backend().begin_step(batch);
    for (int32_t op = 0; op < 3; ++op) {
      bench.backend().enqueue(op);
      bench.read(out, 1);  // Waits for the device.
      EXPECT_EQ(bench.progress().step, batch.step);
      EXPECT_EQ(bench.progress().op, op);
    }
    bench.backend().end_step();
    EXPECT_TRUE(bench.collect().samples.empty());
  }
}

TEST_P(Ops, WeightsLoadInPiecesAndTheRestIsZero) {
  constexpr int64_t kOutputs = 88;
  constexpr int64_t kDepth = 40;
  Bench bench(GetParam(), "", {decodes(kDepth)});
  const BufferId identity = bench.input(kDepth);
  for (int64_t i = 0; i < kDepth * kDepth; ++i) bench[identity].values[i] = i % (kDepth + 1) == 0;
  const BufferId weight = bench.matrix(kOutputs, kDepth);
  const BufferId out = bench.activation(kOutput, "out", kOutputs, {.dtype = DType::kF32});
  bench.add("linear", op::Linear{identity, weight, out});

  // Three pieces of one random tensor of 83 x 35.
  constexpr uint64_t kKey = 9;
  bench.load_with([&](WeightSink& sink) {
    for (const Range rows : {Range{45, 83}, Range{0, 3}, Range{3, 45}}) {
      sink.fill_random({weight, rows.begin, rows.size(), 35}, {kKey, rows.begin * 35, 35, 0, 1});
    }
  });
  Matrix want{kOutputs, std::vector<float>(kDepth * kOutputs)};
  for (int64_t i = 0; i < 83 * 35; ++i) want[i % 35][i / 35] = random_weight(kKey, i);
  bench.prepare(bench.batches()[0]);
  bench.submit(bench.batches()[0]);
  bench.collect();
  EXPECT_EQ(compare_values(bench.read(out, kDepth), want, kDepth, {.stored = GetParam().weights}),
            "");
}

TEST_P(Ops, BlocksAreWrittenAndFilledInPlace) {
  Bench bench(GetParam(), "", {decodes(9)});
  for (const DType dtype : {DType::kF32, GetParam().weights}) {
    bench.activation(kOutput, "out", 40, {.dtype = dtype});
  }
  bench.prepare(bench.batches()[0]);
  const RandomValues random{.key = 5, .first = 1LL << 33, .stride = 100, .mean = 1, .deviation = 2};
  Matrix want{40, std::vector<float>(9 * 40, NAN)};
  for (int64_t r = 0; r < 5; ++r) {
    for (int64_t c = 0; c < 27; ++c) {
      want[3 + r][c] = 1 + 2 * random_weight(random.key, random.first + r * random.stride + c);
    }
  }
  bench.backend().fill_random({{1}, 3, 5, 27}, random);
  EXPECT_EQ(compare_values(bench.read({1}, 9), want, 9, {.stored = GetParam().weights}), "");

  const std::vector<float> block = {1, 2, 3, 4, 5, 6};
  bench.backend().fill_random({{0}, 3, 5, 27}, random);
  bench.backend().write({{0}, 1, 2, 3}, block.data());
  for (int64_t i = 0; i < 6; ++i) want[1 + i / 3][i % 3] = block[i];
  EXPECT_EQ(compare_values(bench.read({0}, 9), want, 9, {}), "");
  std::vector<float> back(6);
  bench.backend().read({{0}, 1, 2, 3}, back.data());
  EXPECT_EQ(back, block);
}

}  // namespace
}  // namespace lockstep::test
