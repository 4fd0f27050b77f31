#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "plan/request.h"
#include "plan/step.h"
#include "sched/prefix_cache.h"

namespace lockstep {

// A request inside its lane, and the arithmetic of its positions.
struct Job {
  Job(RequestId id, Request request);

  RequestId id;
  SamplingParams sampling;
  std::shared_ptr<Constraint> constraint;
  TokenMask allowed;          // What may follow `tokens`; empty without a constraint.
  std::vector<Token> tokens;  // The prompt, then the output that has come back.
  std::string cache_salt;
  std::string kv_source;  // Cleared once that cell has failed it.
  int32_t prompt_length;
  int32_t max_length;  // Of `tokens`.
  int32_t next_score;  // The first prompt position whose score is still owed, or prompt_length.
  int32_t retractions = 0;
  int32_t cached_tokens = 0;  // Of its prompt, at its first admission.
  int32_t overtaken = 0;      // How often a later request was admitted while it was first in line.
  int64_t last_step = 0;      // The latest step in which it has a row.
  size_t update_index = 0;    // Where its lane may have an update of it.

  // Only while it runs.
  SlotId slot;
  std::vector<PageId> pages;
  int32_t admitted = 0;   // How many of `tokens` the ranks got on admission.
  int32_t planned = 0;    // Positions that have been computed or are in flight.
  int32_t confirmed = 0;  // Positions that have given finite logits, and so are fit to share.
  PrefixCache::Pin pin;
  Ticket lease;  // While a prefill cell owes it the positions up to `planned`.

  int32_t length() const { return static_cast<int32_t>(tokens.size()); }
  bool complete() const { return length() == max_length && next_score >= prompt_length; }
  // Positions that it can ever have in the cache: its last token is no step's input.
  int32_t max_planned() const { return max_length - 1; }
  // What it may take from the cache: not the positions whose logits it needs.
  PrefixCache::Text reusable() const;
  PrefixCache::Text shareable() const { return {cache_salt, std::span(tokens).first(confirmed)}; }
  bool prefilling() const { return planned < admitted; }
  // No fewer than the logits that a row of it edits, unless that is more than any vocabulary.
  int32_t max_edits() const;

  // The longest chunk that fits in `room`, which may be of length 0.
  StepRow next_chunk(LaneRows room) const;
  // The next decoding row, unless it is past the limit or has to wait for its token.
  std::optional<StepRow> next_decode(bool device_keeps_tokens) const;
  // Takes in the answer to one of its rows, the first `scores` of which are prompt scores, and
  // moves what there is to report into `update`, with `finish` if the request has ended.
  void accept(std::span<ScoredToken> answer, int32_t scores, RequestUpdate& update);
  // Brings `allowed` up to date with `tokens`. If that fails, so does the request, in `update`.
  void constrain(RequestUpdate& update);
};

}  // namespace lockstep
