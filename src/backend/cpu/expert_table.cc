#include <cstring>

#include "backend/cpu/ops.h"
#include "program/expert_parts.h"

namespace lockstep::cpu {

void run(Context& context, const op::MapExperts& op) {
  const int32_t* table = context.row<int32_t>(op.table, op.layer);
  const int64_t physical = table[op.expert_count];
  for (int64_t row = 0; row < context.rows(op.experts); ++row) {
    for (int32_t& expert :
         std::span(context.row<int32_t>(op.experts, row), context.cols(op.experts))) {
      const int32_t logical = expert;
      expert = replica_of(table, op.expert_count, logical, row + op.first_turn);
      if (!op.loads.valid()) continue;
      auto* loads = context.row<uint32_t>(op.loads, op.layer);
      ++loads[logical];
      ++loads[op.expert_count + part_with(physical, op.ranks, expert)];
    }
  }
}

// Experts travel unpacked, since the other rank's processor may pack them in another way.
void run(Context& context, const op::ExportExpert& op) {
  const ExpertMove& move = context.batch->move.value();
  for (const ExpertPart& part : moved_parts(context.program, op.held, move, &ExpertCopy::from)) {
    const std::span bytes(context.row<std::byte>(op.out) + part.bytes.begin, part.bytes.size());
    if (const auto& packed = context.memory[part.buffer.value].packed) {
      packed->export_rows(part.rows, bytes);
    } else {
      std::memcpy(bytes.data(), context.row(part.buffer, part.rows.begin), bytes.size());
    }
  }
}

void run(Context& context, const op::ImportExpert& op) {
  const ExpertMove& move = context.batch->move.value();
  if (!is_in(op.held, move)) return;
  for (const ExpertPart& part : moved_parts(context.program, op.held, move, &ExpertCopy::to)) {
    const std::span bytes(context.row<std::byte>(op.in) + part.bytes.begin, part.bytes.size());
    if (auto& packed = context.memory[part.buffer.value].packed) {
      packed->import_rows(part.rows, bytes);
    } else {
      std::memcpy(context.row(part.buffer, part.rows.begin), bytes.data(), bytes.size());
    }
  }
  std::ranges::copy(replica_table(move.placement, op.expert_count),
                    context.row<int32_t>(op.table, move.layer - op.held.first_layer));
}

}  // namespace lockstep::cpu
