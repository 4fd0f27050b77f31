#pragma once

#include <cstdint>
#include <vector>

#include "program/program.h"

namespace lockstep {

// The choices that a router with random weights makes for random tokens. Its logits are normal, and
// those of one rank's experts are multiplied by `gain`.
struct SyntheticRouting {
  float gain = 1;
  double skew = 1;                   // The choices of those experts, as a multiple of their share.
  double hit_rate = 0;               // Of tokens, the part that choose any of them.
  std::vector<int32_t> choices;      // [tokens, top_k]
  std::vector<int32_t> own_choices;  // The rows of `choices` that name one of them.
};

// Comes as near to `skew` as a gain can.
SyntheticRouting make_routing(const Program& program, const op::Route& route, Range own_experts,
                              double skew);

}  // namespace lockstep
