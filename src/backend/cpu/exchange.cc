#include <cstring>

#include "backend/cpu/ops.h"

namespace lockstep::cpu {
namespace {

void copy_row(const Context& context, BufferId from, int64_t row, BufferId to, int64_t place) {
  std::memcpy(context.row<std::byte>(to, place), context.row<std::byte>(from, row),
              context.program[to].row_bytes());
}

}  // namespace

void run(Context& context, const op::Pack& op) {
  const int64_t members = context.cols(op.counts);
  const int64_t top_k = context.cols(op.experts);
  const Range share = split(context.rows(op.in), op.shares, op.share);
  std::fill_n(context.row<int32_t>(op.places), context.rows(op.in) * top_k, -1);
  int32_t place = 0;
  for (int64_t member = 0; member < members; ++member) {
    const Range held = split(op.expert_count, members, member);
    const int32_t first_place = place;
    for (int64_t t = share.begin; t < share.end; ++t) {
      const int32_t* chosen = context.row<int32_t>(op.experts, t);
      const int32_t* found = std::find_if(chosen, chosen + top_k,
                                          [&](int32_t expert) { return held.contains(expert); });
      if (found == chosen + top_k) continue;
      context.row<int32_t>(op.places, t)[found - chosen] = place;
      copy_row(context, op.in, t, op.sent, place);
      copy_row(context, op.experts, t, op.sent_experts, place);
      copy_row(context, op.weights, t, op.sent_weights, place);
      ++place;
    }
    context.row<int32_t>(op.counts)[member] = place - first_place;
  }
}

void run(Context& context, const op::Unpack& op) {
  const int64_t hidden = context.cols(op.out);
  const int64_t top_k = context.cols(op.places);
  context.for_each_row(context.rows(op.out), hidden * top_k, [&](int64_t t, int /*thread*/) {
    float* out = context.row(op.out, t);
    for (int64_t j = 0; j < top_k; ++j) {
      const int32_t place = context.row<int32_t>(op.places, t)[j];
      if (place < 0) continue;
      const float* returned = context.row(op.returned, place);
      for (int64_t i = 0; i < hidden; ++i) out[i] += returned[i];
    }
  });
}

}  // namespace lockstep::cpu
