#pragma once

#include <algorithm>

#include "plan/request.h"

namespace lockstep {

// Changes a request so that, submitted again, it goes on after `update` and repeats nothing.
inline void resume_after(const RequestUpdate& update, Request& request) {
  if (request.score_prompt_from) {
    request.score_prompt_from =
        std::max(1, *request.score_prompt_from) + static_cast<int32_t>(update.prompt_scores.size());
  }
  for (const ScoredToken& scored : update.tokens) request.earlier_output.push_back(scored.token);
}

}  // namespace lockstep
