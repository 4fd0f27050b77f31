#include "model/vocabulary.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr int64_t kVocabularyUnit = 8;

}  // namespace

Vocabulary::Vocabulary(ShardBuilder& builder)
    : builder_(builder),
      model_(builder.model),
      shard_tokens_(round_up(ceil_div(model_.facts.vocab_size, builder.layout.lane_width),
                             kVocabularyUnit)) {}

// Shards are equal, so that logits can be gathered; the last ones may be partly or all padding.
BufferId Vocabulary::shard_of(const std::string& tensor, int64_t cols, bool is_head) {
  const int64_t tokens = model_.facts.vocab_size;
  const BufferId buffer = builder_.vocabulary(tensor, shard_tokens_, cols);
  const Range rows{first_token(), std::min(tokens, first_token() + shard_tokens_)};
  if (rows.begin < tokens) {
    WeightSlice slice = matrix_slice(tensor, {tokens, cols}, rows, {0, cols}, buffer, 0);
    if (!is_head) slice.deviation = 1;
    builder_.weights().plain.push_back(std::move(slice));
  }
  return buffer;
}

BufferId Vocabulary::embedding() {
  if (!embedding_.valid()) {
    embedding_ = shard_of(model_.embedding_tensor, model_.facts.hidden, model_.facts.tied_head);
  }
  return embedding_;
}

BufferId Vocabulary::head() {
  if (model_.facts.tied_head) return embedding();
  if (!head_.valid()) head_ = shard_of(kHeadTensor, model_.facts.hidden, true);
  return head_;
}

BufferId Vocabulary::sampled() {
  return builder_.activation("sampled", Rows::kSamples, 1, DType::kI32);
}

void Vocabulary::add_embedding(BufferId kept_tokens, BufferId out, bool next) {
  builder_.add("embed",
               op::Embed{embedding(), kept_tokens, out, static_cast<int32_t>(first_token()),
                         model_.embedding_scale, next});
  builder_.sum_over_lane("embed.reduce", out);
}

void Vocabulary::embed(BufferId out) {
  add_embedding(builder_.last_tokens(), out, false);
}

void Vocabulary::embed_next(BufferId out) {
  add_embedding(sampled(), out, true);
}

void Vocabulary::sample(BufferId states, std::optional<op::Linear> bias) {
  const Layout& layout = builder_.layout;
  const BufferId weight = head();
  const BufferId own = builder_.activation("logits", Rows::kSamples, shard_tokens_, DType::kF32);
  builder_.add("head.logits", op::Linear{states, weight, own});
  if (bias) builder_.add("head.bias", op::Linear{bias->in, bias->weight, own, /*accumulate=*/true});
  const bool first = builder_.place.index == 0;
  BufferId all = first ? own : BufferId{};
  if (first && layout.lane_width > 1) {
    all = builder_.activation("lane_logits", Rows::kSamples, layout.lane_width * shard_tokens_,
                              DType::kF32);
  }
  builder_.communicate("head.gather",
                       {op::Pattern::kGather, layout.lane_group(builder_.place), own, all});
  if (!first) return;
  builder_.add("sample", op::Sample{all, sampled(), layout.lane_width, model_.facts.vocab_size,
                                    model_.logit_scale});
}

BufferId Vocabulary::share_samples() {
  const BufferId tokens = sampled();
  builder_.communicate(
      "sample.broadcast",
      {op::Pattern::kBroadcast, builder_.layout.lane_group(builder_.place), tokens, tokens});
  return tokens;
}

void Vocabulary::keep_samples() {
  builder_.add("sample.keep", op::KeepTokens{share_samples(), builder_.last_tokens()});
}

}  // namespace lockstep
