#pragma once

#include <cstdint>
#include <vector>

#include "plan/expert_placement.h"
#include "program/program.h"

// An expert as it travels between ranks.
namespace lockstep {

// Rows of a weight, as the Program describes them, and where they lie among the expert's bytes.
struct ExpertPart {
  BufferId buffer;
  Range rows;
  Range bytes;
};

// Of expert `index` of the `count` in `weights`: its matrices and any scales, end to end.
std::vector<ExpertPart> expert_parts(const Program& program, op::MlpWeights weights, int64_t count,
                                     int64_t index);

bool is_in(const op::HeldExperts& held, const ExpertMove& move);

// Of the held expert that is at one end of a copy, ExpertCopy::from or ExpertCopy::to. There are
// none if no held expert is.
std::vector<ExpertPart> moved_parts(const Program& program, const op::HeldExperts& held,
                                    const ExpertMove& move, int32_t ExpertCopy::* end);

}  // namespace lockstep
