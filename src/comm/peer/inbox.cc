#include "comm/peer/inbox.h"

namespace lockstep::comm {

ExchangeInbox exchange_inbox(const Layout& layout, const Program& program, const PeerPaths& paths) {
  for (const Op& op : program.ops) {
    const auto* pack = std::get_if<op::Pack>(&op.body);
    if (pack == nullptr || !paths.exchanges()) continue;
    return {.members = layout.stage_width(),
            .rows = paths.exchange_rows,
            .row_words = static_cast<int>(program[pack->in].row_bytes() / kWordBytes),
            .top_k = static_cast<int>(program[pack->experts].cols),
            .experts = pack->expert_count};
  }
  return {};
}

int64_t inbox_bytes(const Layout& layout, const Program& program, const PeerPaths& paths) {
  return (sum_words(paths) + exchange_inbox(layout, program, paths).words()) * kWordBytes;
}

}  // namespace lockstep::comm
