#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "plan/speculation.h"
#include "plan/step.h"
#include "sched/acceptance.h"

namespace lockstep {

// The scheduler's side of a way to guess one request's next tokens. The guessing itself happens
// here or on the ranks. Those keep their drafts at draft_slot(), and the verifier does not ask how
// they were made.
//
// `tokens` are the request's so far. A row is `ahead` if the one before it is still in flight.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // The most drafts that the next row can have. RowDrafts::count and RowDrafts::tokens are set.
  virtual RowDrafts propose(std::span<const Token> tokens, bool ahead) const = 0;
  // Adds what the request's rows would gain if steps went on at each depth.
  virtual void add_to(Forecast& forecast, std::span<const Token> tokens, bool ahead) const = 0;

  // A row has been planned with these drafts, in a step of that depth.
  virtual void on_row(const RowDrafts& drafts, int32_t depth) = 0;
  // A row has been answered. `kept` are the drafts that its step has made.
  virtual void on_answer(std::span<const Token> tokens, Verification verification,
                         std::span<const Token> kept) = 0;
};

// Null without speculation. `rates` is shared by all requests, and outlives them.
std::unique_ptr<Drafter> make_drafter(const Speculation& speculation, AcceptanceRates& rates);

}  // namespace lockstep
