#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <optional>
#include <vector>

#include "backend/batch.h"
#include "backend/chain_rules.h"
#include "base/error.h"
#include "base/random.h"
#include "plan/constraint.h"

// A model whose logits are a hash of its whole context, so that any wrong token, position or page
// changes the output. FakeDevice runs it on batches, and run_alone straight from a request.
namespace lockstep::test {

inline constexpr int kVocab = 24;
using Logits = std::array<float, kVocab>;

inline uint64_t cache_entry(Token token, int32_t position) {
  return random_bits(token, position);
}

inline bool is_finite(uint64_t context) {
  return context % 251 != 0;
}

inline Logits logits_of(uint64_t context, uint64_t noise_key) {
  Logits logits;
  for (int t = 0; t < kVocab; ++t) logits[t] = 4 * random_unit(context ^ noise_key, t) - 2;
  return logits;
}

inline float penalised(float logit, float penalty) {
  return logit > 0 ? logit / penalty : logit * penalty;
}

inline ScoredToken scored(uint64_t context, Token token) {
  return {is_finite(context) ? token : kNoToken, -random_unit(context, token)};
}

inline Token largest(const Logits& logits) {
  return static_cast<Token>(std::ranges::max_element(logits) - logits.begin());
}

inline constexpr float kBanned = -std::numeric_limits<float>::infinity();

// Allows about half of the tokens, by a hash of the whole output, and now and then gives up.
class FakeConstraint : public Constraint {
 public:
  // Each mask is ready only after `delay` calls of take_mask().
  explicit FakeConstraint(uint64_t key, int delay = 0) : key_(key), delay_(delay) {}

  // A bit for each token; 0 where it gives up.
  uint32_t word_after(std::span<const Token> output) const {
    uint64_t hash = mix_bits(key_);
    for (const Token token : output) hash = mix_bits(hash + token + 1);
    return hash % 101 == 0 ? 0 : hash >> 32 | 0b1110;  // More than a request has stop tokens.
  }

  void request_mask(std::span<const Token> output, std::span<const Token> drafts) override {
    word_ = word_after(output);
    calls_ = 0;
    draft_masks_.clear();
    std::vector<Token> guessed(output.begin(), output.end());
    for (const Token draft : drafts) {
      if ((word_after(guessed) >> draft & 1) == 0) break;
      guessed.push_back(draft);
      if (word_after(guessed) == 0) break;
      draft_masks_.push_back(wire::encode(word_after(guessed)));
    }
  }

  std::vector<TokenMask> take_draft_masks() override { return draft_masks_; }

  std::optional<TokenMask> take_mask() override {
    if (calls_++ < delay_) return std::nullopt;
    if (word_ == 0) fail_input("a dead end");
    return wire::encode(word_);
  }

 private:
  uint64_t key_;
  int delay_;
  uint32_t word_ = 0;
  int calls_ = 0;
  std::vector<TokenMask> draft_masks_;
};

inline void apply_mask(uint32_t word, Logits& logits) {
  for (Token t = 0; t < kVocab; ++t) {
    if ((word >> t & 1) == 0) logits[t] = kBanned;
  }
}

// A row of its cache holds a position, its token, and what the draft layer took for the next one.
class FakeDevice {
 public:
  FakeDevice(int32_t page_size, int32_t pages, int32_t slots)
      : page_size_(page_size),
        cache_(page_size * pages, kPoison),
        last_tokens_(slots * (1 + kMaxDraftRounds), kNoToken),
        last_positions_(slots, -1) {}

  void poison(PageId page) {
    std::fill_n(cache_.begin() + page.index * page_size_, page_size_, kPoison);
  }

  std::span<uint64_t> page(int32_t index) {
    return std::span(cache_).subspan(int64_t{index} * page_size_, page_size_);
  }

  void copy(const LaneDelta& delta) {
    for (const PageCopy& store : delta.stores) {
      const auto page = cache_.begin() + store.page.index * page_size_;
      host_[store.host_page].assign(page, page + page_size_);
    }
    for (const int32_t index : delta.freed) poison({index});
    for (const PageCopy& load : delta.loads) {
      std::ranges::copy(host_.at(load.host_page), cache_.begin() + load.page.index * page_size_);
      host_.erase(load.host_page);
    }
  }

  void clone(const LaneDelta& delta) {
    for (const auto& [from, to] : delta.clones) {
      std::ranges::copy(page(from.index), page(to.index).begin());
    }
  }

  StepOutput run(Batch batch, int32_t draft_rounds = 0) {
    for (const Chain& chain : batch.chains) rules_for(batch).place(chain);
    for (int row = 0; row < batch.extents.tokens; ++row) {
      if (batch.cache_rows[row] < 0) continue;
      cache_.at(batch.cache_rows[row]) = batch.positions[row] << 16 | known(batch.tokens[row]) << 8;
    }
    const std::vector<uint64_t> contexts = attend(batch);
    StepOutput output;
    std::vector<Token> sampled;
    for (const SampleRow& row : batch.samples) {
      const uint64_t context = contexts.at(row.token_row);
      Logits logits = logits_of(context, row.noise_key);
      for (int i = 0; i < row.edit_count; ++i) {
        const LogitEdit& edit = batch.edits.at(row.first_edit + i);
        logits.at(edit.token) = penalised(logits.at(edit.token), edit.penalty) + edit.bias;
      }
      if (row.first_mask_word >= 0) apply_mask(batch.masks.at(row.first_mask_word), logits);
      const Token token = row.given == kNoToken ? largest(logits) : row.given;
      if (row.slot >= 0 && batch.chains.empty()) last_tokens_.at(row.slot) = token;
      output.samples.push_back(scored(context, token));
      sampled.push_back(token);
    }
    ChainRules rules = rules_for(batch);
    rules.sampled = sampled.data();
    for (const Chain& chain : batch.chains) output.accepted.push_back(rules.accept(chain));
    for (size_t row = 0; row < batch.next_tokens.size(); ++row) {
      const Token next = batch.next_tokens[row];
      if (batch.cache_rows[row] >= 0)
        cache_[batch.cache_rows[row]] |= next < 0 ? sampled.at(~next) : next;
    }
    output.drafts.resize(draft_rounds * batch.chains.size());
    for (size_t i = 0; draft_rounds > 0 && i < batch.chains.size(); ++i) {
      if (batch.chains[i].length > 0) draft(batch, contexts, i, output);
    }
    return output;
  }

 private:
  static constexpr uint64_t kPoison = 0xdead;

  static Token token_in(uint64_t cached) { return static_cast<Token>(cached >> 8 & 0xff); }
  Token known(Token token) const { return token < 0 ? last_tokens_.at(~token) : token; }

  uint64_t cached(const Batch& batch, int32_t first_page, int32_t position) const {
    return cache_.at(batch.pages.at(first_page + position / page_size_) * page_size_ +
                     position % page_size_);
  }

  ChainRules rules_for(Batch& batch) {
    return {{batch.tokens.data(), batch.positions.data(), batch.cache_rows.data(),
             batch.sequences.data(), batch.samples.data()},
            batch.pages.data(),
            page_size_,
            static_cast<int32_t>(last_positions_.size()),
            last_positions_.data(),
            last_tokens_.data()};
  }

  // A drafter that knows the model but not the edits and masks, and errs on purpose now and then.
  void draft(Batch& batch, const std::vector<uint64_t>& contexts, size_t index,
             StepOutput& output) {
    const Chain& chain = batch.chains[index];
    const int32_t accepted = output.accepted[index];
    int32_t position = batch.positions[chain.first_row + accepted];
    for (int32_t before = 0; before < position; ++before) {
      LOCKSTEP_CHECK(static_cast<Token>(cached(batch, chain.first_page, before) & 0xff) ==
                     token_in(cached(batch, chain.first_page, before + 1)));
    }
    uint64_t context = contexts[chain.first_row + accepted];
    int32_t round = 1;
    for (size_t at = index; at < output.drafts.size(); at += batch.chains.size(), ++round) {
      Token token = 0;
      int32_t own_position = 0;
      int64_t cache_row = 0;
      Sequence sequence;
      SampleRow sample;
      rules_for(batch).lay_out_round(chain, accepted, round,
                                     {&token, &own_position, &cache_row, &sequence, &sample}, 0);
      if (round > 1 && cache_row >= 0) cache_.at(cache_row) |= 0xff;
      context = mix_bits(context + cache_entry(known(token), ++position));
      output.drafts[at] = last_tokens_.at(sample.slot) =
          context % 5 == 0 ? 1 : largest(logits_of(context, sample.noise_key));
    }
  }

  std::vector<uint64_t> attend(const Batch& batch) const {
    std::vector<uint64_t> contexts(batch.extents.tokens);
    for (const Sequence& sequence : batch.sequences) {
      const int32_t first_new = sequence.context - sequence.length;
      uint64_t context = 0;
      for (int32_t position = 0; position < sequence.context; ++position) {
        const uint64_t row = cached(batch, sequence.first_page, position);
        context = mix_bits(context + cache_entry(token_in(row), static_cast<int32_t>(row >> 16)));
        if (position >= first_new) contexts.at(sequence.first_row + position - first_new) = context;
      }
    }
    return contexts;
  }

  int32_t page_size_;
  std::vector<uint64_t> cache_;
  std::map<int32_t, std::vector<uint64_t>> host_;
  std::vector<Token> last_tokens_;
  std::vector<int32_t> last_positions_;
};

inline bool contains(const std::vector<Token>& tokens, Token token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

inline uint32_t allowed_alone(const Request& request, std::span<const Token> tokens) {
  const auto* constraint = static_cast<const FakeConstraint*>(request.constraint.get());
  return constraint != nullptr ? constraint->word_after(tokens.subspan(request.prompt.size()))
                               : ~0U;
}

inline Token choose_alone(const Request& request, const std::vector<Token>& tokens,
                          uint64_t context) {
  const SamplingParams& sampling = request.sampling;
  const auto output = tokens.begin() + std::ssize(request.prompt);
  Logits logits = logits_of(context, sampling_key(sampling.seed, std::ssize(tokens)));
  for (Token t = 0; t < kVocab; ++t) {
    float bias = 0;
    for (const TokenValue& given : sampling.logit_bias) bias += given.token == t ? given.value : 0;
    const auto count = static_cast<float>(std::count(output, tokens.end(), t));
    if (count > 0) bias -= sampling.presence_penalty + sampling.frequency_penalty * count;
    if (contains(sampling.stop_tokens, t) && tokens.end() - output < sampling.min_tokens) {
      bias = kBanned;
    }
    logits[t] = penalised(logits[t], contains(tokens, t) ? sampling.repetition_penalty : 1) + bias;
  }
  apply_mask(allowed_alone(request, tokens), logits);
  return largest(logits);
}

// All that a request should report.
inline RequestUpdate run_alone(const Request& request) {
  RequestUpdate all{.finish = Finish::kLength};
  std::vector<Token> tokens = request.prompt;
  const auto prompt = static_cast<int32_t>(tokens.size());
  uint64_t context = 0;
  for (int32_t next = 1; next < prompt + request.max_tokens; ++next) {
    context = mix_bits(context + cache_entry(tokens[next - 1], next - 1));
    if (next < request.score_prompt_from.value_or(prompt)) continue;
    if (!is_finite(context) || allowed_alone(request, tokens) == 0) {
      all.finish = Finish::kFailed;
      break;
    }
    if (next >= prompt) tokens.push_back(choose_alone(request, tokens, context));
    const ScoredToken score = scored(context, tokens[next]);
    next < prompt ? all.prompt_scores.emplace_back(score) : all.tokens.emplace_back(score);
    if (next >= prompt && contains(request.sampling.stop_tokens, tokens[next])) {
      all.finish = Finish::kStop;
      break;
    }
  }
  return all;
}

}  // namespace lockstep::test
