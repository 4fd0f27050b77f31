#include "program/cost.h"

#include <algorithm>
#include <numeric>

#include "program/access.h"
#include "program/exchange.h"

namespace lockstep {
namespace {

int64_t bytes_with_scales(const Program& program, BufferId weight) {
  const BufferId scales = program[weight].scales;
  return program[weight].bytes() + (scales.valid() ? program[scales].bytes() : 0);
}

}  // namespace

std::vector<int64_t> bytes_to_read(const Layout& layout, const Program& program,
                                   int64_t context_tokens, std::span<const int32_t> experts_touched,
                                   int64_t sequences) {
  std::vector<int64_t> bytes;
  size_t moe_layer = 0;
  for (const Op& op : program.ops) {
    int64_t& total = bytes.emplace_back();
    if (std::holds_alternative<op::Embed>(op.body)) continue;  // It reads one row a token.
    const auto* mla = std::get_if<op::MlaAttention>(&op.body);
    const int64_t cached = mla != nullptr && mla->selection.valid()
                               ? std::min(context_tokens, sequences * program[mla->selection].cols)
                               : context_tokens;
    for (const BufferId id : access_of(layout, program, op.body).reads) {
      const Buffer& buffer = program[id];
      if (buffer.storage == Storage::kWeight) total += buffer.bytes();
      if (buffer.storage == Storage::kPlane) total += buffer.row_bytes() * cached;
    }
    const auto* experts = std::get_if<op::Experts>(&op.body);
    if (experts == nullptr || moe_layer == experts_touched.size()) continue;
    const int64_t idle = experts->count - experts_touched[moe_layer++];
    if (idle == 0) continue;
    const int64_t all = bytes_with_scales(program, experts->routed.gate_up) +
                        bytes_with_scales(program, experts->routed.down);
    total -= all / experts->count * idle;
  }
  return bytes;
}

int64_t bytes_exchanged(const Layout& layout, const Program& program, const StepShape& shape) {
  int64_t bytes = 0;
  int64_t sent_rows = 0;
  for (const Op& op : program.ops) {
    const auto* start = std::get_if<op::Start>(&op.body);
    if (const auto* pack = std::get_if<op::Pack>(&op.body)) {
      const int64_t takers = std::min(program[pack->experts].cols, program[pack->counts].cols);
      const int32_t tokens = extents_of(layout, program.rank, shape).tokens;
      sent_rows = split(tokens, pack->shares, pack->share).size() * takers;
    }
    if (start == nullptr) continue;
    if (op::is_all_to_all(start->pattern)) {
      const int64_t rows = start->pattern == op::Pattern::kCounts ? 1 : sent_rows;
      bytes += rows * program[start->in].row_bytes();
      continue;
    }
    const std::vector<int64_t> counts = exchange_of(layout, program, *start, shape).counts;
    const bool all_pieces = op::moves_shares(start->pattern) ||
                            (start->pattern == op::Pattern::kGather && start->out.valid());
    const int64_t elements =
        all_pieces ? std::accumulate(counts.begin(), counts.end(), int64_t{0}) : counts.front();
    bytes += elements * size_of(program[start->in].dtype);
  }
  return bytes;
}

}  // namespace lockstep
