#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "base/units.h"
#include "plan/request.h"

namespace lockstep {

// Limits what one request may produce. A client chooses what its masks cost, so they are computed
// on threads of their own: the leader's thread only asks for one and collects it.
class Constraint {
 public:
  virtual ~Constraint() = default;

  // Asks for the tokens that may follow `output`, which begins with that of the call before. The
  // answer depends on nothing else, so a request may be retracted or submitted again.
  // `drafts` are guesses at what follows, which commit it to nothing.
  virtual void request_mask(std::span<const Token> output, std::span<const Token> drafts) = 0;
  // The answer, with at least one token in it, once it is ready. Throws an Error if the request
  // cannot go on.
  virtual std::optional<TokenMask> take_mask() = 0;
  // After that answer: what may follow each of the first drafts. It ends before a draft that is not
  // allowed or that nothing may follow, or sooner.
  virtual std::vector<TokenMask> take_draft_masks() = 0;

  // `wake` will be called, on any thread, whenever an answer becomes ready.
  virtual void on_ready(const std::function<void()>& /*wake*/) {}
  // Waits for the answer, but not for one that is known to be slow.
  virtual void wait_until(Clock::time_point /*deadline*/) {}
};

}  // namespace lockstep
