#pragma once

#include <cstdint>
#include <vector>

#include "program/program.h"

namespace lockstep {

// The rounds of a rehearsal count from 1: empty, skewed and full batches.
inline constexpr int32_t kRehearsalRounds = 3;

// The ops that each round runs: the first with a collective of each group, pattern, type and width,
// and the first device-initiated Dispatch, which runs with its Combine. The verifier has shown
// those to be the same on every member, so all leave out the same repeats.
std::vector<int32_t> rehearsed_ops(const Program& program);

}  // namespace lockstep
