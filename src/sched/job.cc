#include "sched/job.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace lockstep {

Job::Job(RequestId id, Request request)
    : id(id),
      sampling(std::move(request.sampling)),
      constraint(std::move(request.constraint)),
      tokens(std::move(request.prompt)),
      cache_salt(std::move(request.cache_salt)),
      kv_source(std::move(request.kv_source)),
      prompt_length(length()),
      max_length(prompt_length + request.max_tokens),
      next_score(std::max(1, request.score_prompt_from.value_or(prompt_length))) {
  tokens.insert(tokens.end(), request.earlier_output.begin(), request.earlier_output.end());
}

PrefixCache::Text Job::reusable() const {
  const int32_t first_needed = (next_score < prompt_length ? next_score : length()) - 1;
  return {cache_salt, std::span(tokens).first(first_needed)};
}

int32_t Job::max_edits() const {
  const int64_t edits = std::ssize(sampling.logit_bias) + std::ssize(sampling.stop_tokens) +
                        (has_penalties(sampling) ? length() : 0);
  return static_cast<int32_t>(std::min<int64_t>(edits, kMaxStepEdits));
}

StepRow Job::next_chunk(LaneRows room) const {
  const int32_t first_score = std::max(next_score, planned + 1);
  const auto row_until = [&](int32_t end) {
    return StepRow{.slot = slot,
                   .position = planned,
                   .length = end - planned,
                   .scores = std::max(0, std::min(end, prompt_length - 1) - first_score + 1),
                   .sample = end == admitted};
  };
  StepRow row = row_until(std::min({planned + room.tokens, admitted, max_planned()}));
  if (row.scores > room.samples) row = row_until(first_score + room.samples - 1);
  // The scores fit, but the sample does not.
  if (row.logit_rows() > room.samples) row = row_until(row.end() - 1);
  return row;
}

std::optional<StepRow> Job::next_decode(bool device_keeps_tokens) const {
  if (prefilling() || planned == max_planned()) return std::nullopt;
  const bool known = planned < length();
  if (!known && (!device_keeps_tokens || has_penalties(sampling) || constraint))
    return std::nullopt;
  return StepRow{.slot = slot,
                 .position = planned,
                 .length = 1,
                 .token = known ? tokens[planned] : kNoToken,
                 .sample = true};
}

void Job::accept(std::span<ScoredToken> answer, int32_t scores, RequestUpdate& update) {
  const int32_t length_before = length();
  for (ScoredToken& scored : answer) {
    const bool is_score = scores-- > 0;
    const Token token = scored.token;
    if (token == kNoToken) {
      update.finish = Finish::kFailed;
      update.error = fmt::format(
          "the model's logits for position {} are not finite (NaN or infinity): check the weights, "
          "or serve them with a wider --dtype",
          is_score ? next_score : length());
      return;
    }
    if (is_score) {
      ++next_score;
      update.prompt_scores.push_back(std::move(scored));
      continue;
    }
    tokens.push_back(token);
    update.tokens.push_back(std::move(scored));
    if (std::ranges::find(sampling.stop_tokens, token) != sampling.stop_tokens.end()) {
      update.finish = Finish::kStop;
      return;
    }
  }
  if (complete()) {
    update.finish = Finish::kLength;
  } else if (length() > length_before) {
    constrain(update);
  }
}

void Job::constrain(RequestUpdate& update) {
  if (!constraint) return;
  try {
    allowed = constraint->allowed_after(std::span(tokens).subspan(prompt_length));
  } catch (const Error& error) {
    update.finish = Finish::kFailed;
    update.error = error.what();
  }
}

}  // namespace lockstep
