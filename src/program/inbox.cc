#include "program/inbox.h"

namespace lockstep {

ExchangeInbox exchange_inbox(const Layout& layout, const Program& program) {
  // Larger passes come first, so the first such Dispatch has the largest capacity.
  for (const Op& op : program.ops) {
    const auto* dispatch = std::get_if<op::Dispatch>(&op.body);
    if (dispatch == nullptr || !uses_peer_memory(op.body)) continue;
    const int64_t row_bytes = program[dispatch->in.values].row_bytes();
    return {.members = layout.groups[dispatch->exchange.group.value].size(),
            .rows = dispatch->exchange.capacity,
            .row_words = static_cast<int>(ceil_div(row_bytes, kWordBytes)),
            .top_k = static_cast<int>(program[dispatch->in.experts].cols),
            .experts = dispatch->exchange.expert_count,
            .first_expert = dispatch->exchange.first_expert,
            .group = dispatch->exchange.group};
  }
  return {};
}

int64_t inbox_bytes(const Layout& layout, const Program& program) {
  return (sum_words(layout.peer_paths) + exchange_inbox(layout, program).words()) * kWordBytes;
}

}  // namespace lockstep
