#include "program/expert_parts.h"

namespace lockstep {

std::vector<ExpertPart> expert_parts(const Program& program, op::MlpWeights weights, int64_t count,
                                     int64_t index) {
  std::vector<ExpertPart> parts;
  int64_t offset = 0;
  const auto add = [&](BufferId id) {
    if (!id.valid()) return;
    const int64_t bytes = program[id].bytes() / count;
    parts.push_back({id, split(program[id].capacity, count, index), {offset, offset + bytes}});
    offset += bytes;
  };
  for (const BufferId matrix : {weights.gate_up, weights.down}) {
    add(matrix);
    for (const BufferId companion : program[matrix].companions()) add(companion);
  }
  return parts;
}

bool is_in(const op::HeldExperts& held, const ExpertMove& move) {
  return Range{0, std::ssize(held.layers)}.contains(move.layer - held.first_layer);
}

std::vector<ExpertPart> moved_parts(const Program& program, const op::HeldExperts& held,
                                    const ExpertMove& move, int32_t ExpertCopy::* end) {
  if (!is_in(held, move)) return {};
  for (const ExpertCopy& copy : move.copies) {
    const int32_t index = copy.*end - held.first_expert;
    if (index < 0 || index >= held.count) continue;
    return expert_parts(program, held.layers[move.layer - held.first_layer], held.count, index);
  }
  return {};
}

}  // namespace lockstep
