#include <cstring>

#include "backend/cpu/ops.h"
#include "backend/cpu/planes.h"
#include "program/packet.h"

namespace lockstep::cpu {
namespace {

void copy_row(const Context& context, BufferId from, int64_t row, BufferId to, int64_t place) {
  std::memcpy(context.row<std::byte>(to, place), context.row<std::byte>(from, row),
              context.program[to].row_bytes());
}

void write_packet(const Context& context, const op::WritePackets& op, int64_t row, int64_t place) {
  const Packet packet = Packet::of(context.program, op.in, op.fp8.has_value());
  auto* bytes = context.row<uint8_t>(op.packets, place);
  const float* values = context.row(op.in.values, row);
  if (!op.fp8) std::memcpy(bytes, values, packet.scales());
  auto* scale = reinterpret_cast<float*>(bytes + packet.scales());
  for (int col = 0; op.fp8 && col < packet.hidden; col += Packet::kColsPerScale) {
    *scale++ = round_to_fp8({values + col, Packet::kColsPerScale}, *op.fp8, bytes + col);
  }
  std::memcpy(bytes + packet.choices(), context.row(op.in.experts, row),
              packet.top_k * sizeof(int32_t));
  std::memcpy(bytes + packet.weights(), context.row(op.in.weights, row),
              packet.top_k * sizeof(float));
}

void read_packet(const Context& context, const op::ReadPackets& op, int64_t row) {
  const Packet packet = Packet::of(context.program, op.out, op.fp8);
  const auto* bytes = context.row<int8_t>(op.packets, row);
  float* values = context.row(op.out.values, row);
  if (!op.fp8) std::memcpy(values, bytes, packet.scales());
  const auto* scale = reinterpret_cast<const float*>(bytes + packet.scales());
  for (int col = 0; op.fp8 && col < packet.hidden; col += Packet::kColsPerScale) {
    context.kernels.widen_fp8(bytes + col, *scale++, values + col, Packet::kColsPerScale);
  }
  std::memcpy(context.row(op.out.experts, row), bytes + packet.choices(),
              packet.top_k * sizeof(int32_t));
  std::memcpy(context.row(op.out.weights, row), bytes + packet.weights(),
              packet.top_k * sizeof(float));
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
      const int32_t* found = std::find_if(chosen, chosen + top_k, [&](int32_t expert) {
        return held.contains(expert - op.first_expert);
      });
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

void run(Context& context, const op::WritePackets& op) {
  const int64_t nodes = context.cols(op.counts);
  const Range share = split(context.rows(op.in.values), op.shares, op.share);
  std::fill_n(context.row<int32_t>(op.places), context.rows(op.places) * nodes, -1);
  for (int64_t node = 0; node < nodes; ++node) {
    const Range held = experts_of_node(op.expert_count, nodes, op.node_ranks, node);
    int32_t count = 0;
    for (int64_t t = share.begin; t < share.end; ++t) {
      const std::span chosen(context.row<int32_t>(op.in.experts, t), context.cols(op.in.experts));
      if (std::ranges::none_of(chosen, [&](int32_t expert) { return held.contains(expert); }))
        continue;
      const int64_t place = node * share.size() + count++;
      context.row<int32_t>(op.places, t)[node] = static_cast<int32_t>(place);
      write_packet(context, op, t, place);
    }
    context.row<int32_t>(op.counts)[node] = count;
  }
}

void run(Context& context, const op::ReadPackets& op) {
  const int32_t* arrivals = context.row<int32_t>(op.arrivals);
  int32_t row = 0;
  for (const int32_t end : context.batch->extents.rail_ends) {
    for (const int32_t used = std::min(end, row + *arrivals++); row < used; ++row)
      read_packet(context, op, row);
    for (; row < end; ++row) {
      std::fill_n(context.row<int32_t>(op.out.experts, row), context.cols(op.out.experts), -1);
      std::fill_n(context.row(op.out.weights, row), context.cols(op.out.weights), 0.0F);
    }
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
