#include "control/rehearsed_ops.h"

#include <set>
#include <tuple>
#include <utility>

#include "program/exchange.h"

namespace lockstep {

std::vector<int32_t> rehearsed_ops(const Program& program) {
  std::vector<int32_t> ops;
  std::set<std::tuple<GroupId, op::Pattern, bool, DType, int64_t>> seen;
  bool has_peer_exchange = false;
  for (int32_t index = 0; index < std::ssize(program.ops); ++index) {
    const op::Any& body = program.ops[index].body;
    bool is_new = std::holds_alternative<op::Dispatch>(body) && uses_peer_memory(body) &&
                  !std::exchange(has_peer_exchange, true);
    for (const op::Start& start : collectives_of(body)) {
      const Buffer& in = program[start.in];
      const bool by_device = start.peer_memory || start.rows_to.valid();
      is_new |= seen.emplace(start.group, start.pattern, by_device, in.dtype, in.cols).second;
    }
    if (is_new) ops.push_back(index);
  }
  return ops;
}

}  // namespace lockstep
