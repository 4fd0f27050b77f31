#include "control/rehearsed_ops.h"

#include <set>
#include <tuple>

namespace lockstep {

std::vector<int32_t> rehearsed_ops(const Program& program) {
  std::vector<int32_t> ops;
  std::set<std::tuple<GroupId, op::Pattern, DType, int64_t>> seen;
  for (int32_t index = 0; index < std::ssize(program.ops); ++index) {
    const auto* start = std::get_if<op::Start>(&program.ops[index].body);
    if (start == nullptr) continue;
    const Buffer& in = program[start->in];
    if (seen.emplace(start->group, start->pattern, in.dtype, in.cols).second) ops.push_back(index);
  }
  return ops;
}

}  // namespace lockstep
