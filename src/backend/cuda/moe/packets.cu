// Writes tokens into the packets that go between nodes, and reads them there. A block of 8 warps
// takes one token, and a thread 8 values at a time; in FP8, 16 lanes share a scale. A token is
// rounded once for all of its nodes. Both directions are bound by the rows' bytes.
#include "backend/cuda/launch.cuh"
#include "backend/cuda/moe/exchange.h"
#include "backend/cuda/moe/numbering.cuh"
#include "backend/cuda/rounding.cuh"
#include "program/packet.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kScaleLanes = Packet::kColsPerScale / 8;

// Both sides of the conversion.
struct PacketRows {
  Packet packet;
  std::byte* packets;
  uint4* values;
  int32_t* experts;
  float* weights;

  template <class T>
  __device__ T* field(int64_t place, int offset) const {
    return reinterpret_cast<T*>(packets + place * packet.bytes() + offset);
  }
};

PacketRows packet_rows(const Context& context, BufferId packets, const op::RoutedRows& rows,
                       bool fp8) {
  return {Packet::of(context.program, rows, fp8), context.data<std::byte>(packets),
          context.data<uint4>(rows.values), context.data<int32_t>(rows.experts),
          context.data<float>(rows.weights)};
}

struct Destinations {
  int32_t* places;
  int32_t* counts;
  int nodes;
  int node_ranks;
  int expert_count;
  int tokens;
  Range share;
};

// A block takes one node.
__global__ void number_packets(PacketRows rows, Destinations to, Stamp stamp) {
  enter_op(stamp);
  const int node = blockIdx.x;
  const int top_k = rows.packet.top_k;
  const Range held = experts_of_node(to.expert_count, to.nodes, to.node_ranks, node);
  int count = 0;
  for (int first = 0; first < to.tokens; first += kThreads) {
    const int64_t row = first + threadIdx.x;
    bool goes = false;
    for (int j = 0; j < top_k && to.share.contains(row); ++j)
      goes |= held.contains(rows.experts[row * top_k + j]);
    const int place = node * to.share.size() + take_place<kThreads>(goes, count);
    if (row < to.tokens) to.places[row * to.nodes + node] = goes ? place : -1;
  }
  if (threadIdx.x == 0) to.counts[node] = count;
}

__global__ void write_packets(PacketRows rows, Destinations to, ScaleFormat format, Stamp stamp) {
  enter_op(stamp);
  const Packet& packet = rows.packet;
  const int64_t row = to.share.begin + blockIdx.x;
  const int pieces = packet.hidden / 8;
  const auto for_each_place = [&](auto store) {
    for (int node = 0; node < to.nodes; ++node) {
      const int place = to.places[row * to.nodes + node];
      if (place >= 0) store(place);
    }
  };
  for (int first = 0; first < pieces; first += kThreads) {
    const int i = first + threadIdx.x;
    const uint4 piece = i < pieces ? rows.values[row * pieces + i] : uint4{};
    float values[1][8];
    unpack_bf16(piece, values[0]);
    uint2 codes[1];
    const float scale = round_group<kScaleLanes>(values, codes, format);
    if (i >= pieces) continue;
    for_each_place([&](int place) {
      if (!packet.fp8()) {
        rows.field<uint4>(place, 0)[i] = piece;
        return;
      }
      rows.field<uint2>(place, 0)[i] = codes[0];
      if (i % kScaleLanes == 0) rows.field<float>(place, packet.scales())[i / kScaleLanes] = scale;
    });
  }
  for (int j = threadIdx.x; j < packet.top_k; j += kThreads) {
    for_each_place([&](int place) {
      rows.field<int32_t>(place, packet.choices())[j] = rows.experts[row * packet.top_k + j];
      rows.field<float>(place, packet.weights())[j] = rows.weights[row * packet.top_k + j];
    });
  }
}

struct RailPieces {
  const int32_t* arrivals;
  int32_t ends[kMostRailNodes];
};

__global__ void read_packets(PacketRows rows, const __grid_constant__ RailPieces rail,
                             Stamp stamp) {
  enter_op(stamp);
  const Packet& packet = rows.packet;
  const int64_t row = blockIdx.x;
  int node = 0;
  while (row >= rail.ends[node]) ++node;
  const bool arrived = row - (node > 0 ? rail.ends[node - 1] : 0) < rail.arrivals[node];
  for (int j = threadIdx.x; j < packet.top_k; j += kThreads) {
    rows.experts[row * packet.top_k + j] =
        arrived ? rows.field<int32_t>(row, packet.choices())[j] : -1;
    rows.weights[row * packet.top_k + j] =
        arrived ? rows.field<float>(row, packet.weights())[j] : 0;
  }
  const int pieces = packet.hidden / 8;
  for (int i = threadIdx.x; arrived && i < pieces; i += kThreads) {
    rows.values[row * pieces + i] =
        packet.fp8() ? widen_scaled(rows.field<uint2>(row, 0)[i],
                                    rows.field<float>(row, packet.scales())[i / kScaleLanes])
                     : rows.field<uint4>(row, 0)[i];
  }
}

}  // namespace

void run(const Context& context, const op::WritePackets& op) {
  const PacketRows rows = packet_rows(context, op.packets, op.in, op.fp8.has_value());
  const Destinations to{.places = context.data<int32_t>(op.places),
                        .counts = context.data<int32_t>(op.counts),
                        .nodes = context.cols(op.counts),
                        .node_ranks = op.node_ranks,
                        .expert_count = op.expert_count,
                        .tokens = context.rows(op.places),
                        .share = split(context.rows(op.places), op.shares, op.share)};
  launch(context, number_packets, {dim3(to.nodes), dim3(kThreads)}, rows, to, context.stamp);
  if (to.share.empty()) return;
  launch(context, write_packets, {dim3(to.share.size()), dim3(kThreads)}, rows, to,
         op.fp8.value_or(ScaleFormat::kFloat32), context.stamp);
}

void run(const Context& context, const op::ReadPackets& op) {
  RailPieces rail{context.data<int32_t>(op.arrivals)};
  std::ranges::copy(context.batch.extents.rail_ends, rail.ends);
  launch(context, read_packets, {dim3(context.rows(op.packets)), dim3(kThreads)},
         packet_rows(context, op.packets, op.out, op.fp8), rail, context.stamp);
}

}  // namespace lockstep::cuda
