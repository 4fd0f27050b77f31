#include <cuda_fp8.h>

#include "backend/cuda/rounding.cuh"
#include "comm/peer/cuda/post.cuh"

// The device-initiated expert exchange, in three kernels: send, receive and combine. A row's
// choices go to every member, and its values only to those that hold one of its experts.
//
// A block has 16 warps, all alike. A warp takes a segment of 32 words of a row, and a lane one word
// of 16 bytes. Few rows are bound by the latency of one write to a peer, and many by the link.
//
// In each of the two phases every member signals every other, even with no row for it. So none can
// get a phase ahead, and one inbox serves every layer.
namespace lockstep::comm {
namespace {

using cuda::kWarpSize;
using cuda::kWholeWarp;

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;

// FP8 values are scaled exactly as the experts would scale them. A segment's scales fill one word.
constexpr int kGroupLanes = 8;

enum Phase { kDispatch, kCombine };

// Cuts a range into a part for each member.
struct Parts {
  int begins[kMostPeers + 1];  // Past the members, the end.

  __host__ __device__ int end() const { return begins[kMostPeers]; }
  __device__ int owner(int index) const {
    int member = 0;
#pragma unroll
    for (int i = 1; i < kMostPeers; ++i) member += index >= begins[i] ? 1 : 0;
    return member;
  }
  // Or kMostPeers, for an index outside the range.
  __device__ int holder(int index) const {
    return index >= begins[0] && index < end() ? owner(index) : kMostPeers;
  }
};

struct Layer {
  ExchangeInbox inbox;
  Parts experts;
  Parts stage_rows;
  int own_rows;
  ScaleFormat scale_format;

  const uint4* in;
  const uint32_t* choices;
  const uint32_t* weights;
  uint4* out;
  uint4* received;
  uint32_t* received_choices;
  uint32_t* received_weights;
  const uint4* results;
};

constexpr int segments_in(int words) {
  return (words + kWarpSize - 1) / kWarpSize;
}

constexpr int dispatched_words(const ExchangeInbox& inbox, bool fp8) {
  return fp8 ? inbox.row_words / 2 : inbox.row_words;
}

__device__ int lane() {
  return threadIdx.x % kWarpSize;
}

__device__ int warp() {
  return threadIdx.x / kWarpSize;
}

// Deals out the segments of some rows to the grid's warps, and calls work(row, word) on each lane.
template <class Work>
__device__ void for_each_segment(int rows, int row_words, Work work) {
  const int segments = segments_in(row_words);
  for (int i = warp() * gridDim.x + blockIdx.x; i < rows * segments; i += kWarps * gridDim.x) {
    work(i / segments, i % segments * kWarpSize + lane());
  }
}

// Lane j returns the member that holds choice j of the row. It is kMostPeers past the choices, and
// for an expert of another node.
__device__ int holder_of_choice(const Layer& layer, const uint32_t* choices, int row) {
  const int top_k = layer.inbox.top_k;
  return lane() < top_k ? layer.experts.holder(choices[row * top_k + lane()]) : kMostPeers;
}

// The grid's last warp has the least else to do.
__device__ bool signals(const PeerGroup& channel) {
  return blockIdx.x == gridDim.x - 1 && warp() == kWarps - 1 && lane() < channel.members;
}

__device__ void send_signals(const PeerGroup& channel, Phase phase) {
  if (signals(channel)) post(channel, lane(), phase * kMostPeers + channel.self, {});
}

__device__ void await_signals(const PeerGroup& channel, Phase phase) {
  if (signals(channel)) take(channel, from(channel, lane(), phase * kMostPeers + lane()));
  __syncwarp();
}

struct Rounded {
  uint4 values;
  uint4 scales;
};

// The whole warp calls it, and each lane gives 16 values or null.
__device__ Rounded round_to_fp8(const uint4* pair, ScaleFormat format) {
  float halves[2][8] = {};
  if (pair != nullptr) {
    cuda::unpack_bf16(pair[0], halves[0]);
    cuda::unpack_bf16(pair[1], halves[1]);
  }
  uint2 codes[2];
  const float own_scale = cuda::round_group<kGroupLanes>(halves, codes, format);
  const auto scale = [&](int group) {
    return __float_as_uint(__shfl_sync(kWholeWarp, own_scale, group * kGroupLanes));
  };
  return {{codes[0].x, codes[0].y, codes[1].x, codes[1].y},
          {scale(0), scale(1), scale(2), scale(3)}};
}

template <bool kFp8>
__global__ __launch_bounds__(kThreads) void send_rows(const __grid_constant__ PeerGroup channel,
                                                      const __grid_constant__ Layer layer) {
  enter(channel);
  send_signals(channel, kDispatch);
  const ExchangeInbox& inbox = layer.inbox;
  const int words = dispatched_words(inbox, kFp8);
  for_each_segment(layer.own_rows, words, [&](int row, int word) {
    const uint4* values = layer.in + int64_t{row} * inbox.row_words;
    const int holder = holder_of_choice(layer, layer.choices, row);
    const bool has_choice = word < inbox.top_k;
    uint4 choice{};
    if (has_choice) {
      choice = {layer.choices[row * inbox.top_k + word], layer.weights[row * inbox.top_k + word]};
    }
    Rounded sent{};
    if (kFp8) {
      sent = round_to_fp8(word < words ? values + 2 * word : nullptr, layer.scale_format);
    } else if (word < words) {
      sent.values = values[word];
    }
    const uint32_t takers = __reduce_or_sync(kWholeWarp, 1U << holder);
    const int64_t slot = inbox.slot(channel.self, row);
    for (int member = 0; member < channel.members; ++member) {
      if (has_choice) post(channel, member, slot + inbox.row_words + word, choice);
      if ((takers >> member & 1) == 0) continue;
      if (word < words) post(channel, member, slot + word, sent.values);
      if (kFp8 && lane() == 0) post(channel, member, slot + words + word / kWarpSize, sent.scales);
    }
  });
}

__device__ InboxWord slot_word(const PeerGroup& channel, const Layer& layer, int row, int word) {
  const int member = layer.stage_rows.owner(row);
  return from(channel, member,
              layer.inbox.slot(member, row - layer.stage_rows.begins[member]) + word);
}

// The whole warp calls it. Returns whether the row's values are coming too.
__device__ bool receive_choices(const PeerGroup& channel, const Layer& layer, int row) {
  const int top_k = layer.inbox.top_k;
  bool held = false;
  if (row < layer.stage_rows.end() && lane() < top_k) {
    const uint4 choice =
        take(channel, slot_word(channel, layer, row, layer.inbox.row_words + lane()));
    layer.received_choices[row * top_k + lane()] = choice.x;
    layer.received_weights[row * top_k + lane()] = choice.y;
    held = layer.experts.holder(choice.x) == channel.self;
  }
  return __any_sync(kWholeWarp, held);
}

template <bool kFp8>
__device__ void receive_segment(const PeerGroup& channel, const Layer& layer, int row,
                                int segment) {
  const int words = dispatched_words(layer.inbox, kFp8);
  const int word = segment * kWarpSize + lane();
  const InboxWord source = slot_word(channel, layer, row, word);
  uint4 values = word < words ? peek(source.place) : uint4{};
  float scale = 1;
  if (kFp8) {
    uint4 scales{};
    if (lane() == 0) scales = take(channel, slot_word(channel, layer, row, words + segment));
    const uint32_t of_groups[] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
    for (int group = 0; group < 4; ++group) {
      const uint32_t bits = __shfl_sync(kWholeWarp, of_groups[group], 0);
      if (lane() / kGroupLanes == group) scale = __uint_as_float(bits);
    }
  }
  if (word >= words) return;
  values = take(channel, source, values);
  uint4* received = layer.received + int64_t{row} * layer.inbox.row_words;
  if (kFp8) {
    received[2 * word] = cuda::widen_scaled({values.x, values.y}, scale);
    received[2 * word + 1] = cuda::widen_scaled({values.z, values.w}, scale);
  } else {
    received[word] = values;
  }
}

// A block finds out which of kWarps rows are for this rank, and then shares out their segments.
template <bool kFp8>
__global__ __launch_bounds__(kThreads) void receive_rows(const __grid_constant__ PeerGroup channel,
                                                         const __grid_constant__ Layer layer) {
  __shared__ bool coming[kWarps];
  enter(channel);
  await_signals(channel, kDispatch);
  const int segments = segments_in(dispatched_words(layer.inbox, kFp8));
  for (int first = blockIdx.x; first < layer.stage_rows.end(); first += kWarps * gridDim.x) {
    const bool held = receive_choices(channel, layer, first + warp() * gridDim.x);
    if (lane() == 0) coming[warp()] = held;
    __syncthreads();
    uint32_t rows = __ballot_sync(kWholeWarp, lane() < kWarps && coming[lane()]);
    __syncthreads();
    for (int segment = warp(); rows != 0; rows &= rows - 1, segment -= segments) {
      for (; segment < segments; segment += kWarps) {
        receive_segment<kFp8>(channel, layer, first + (__ffs(rows) - 1) * gridDim.x, segment);
      }
    }
  }
}

__global__ __launch_bounds__(kThreads) void combine_rows(const __grid_constant__ PeerGroup channel,
                                                         const __grid_constant__ Layer layer) {
  enter(channel);
  send_signals(channel, kCombine);
  const ExchangeInbox& inbox = layer.inbox;
  const int words = inbox.row_words;
  for_each_segment(layer.stage_rows.end(), words, [&](int row, int word) {
    // It is read before it is known to be needed, so that the two reads overlap.
    const uint4 result = word < words ? peek(layer.results + int64_t{row} * words + word) : uint4{};
    const int holder = holder_of_choice(layer, layer.received_choices, row);
    if (!__any_sync(kWholeWarp, holder == channel.self) || word >= words) return;
    const int member = layer.stage_rows.owner(row);
    const int own_row = row - layer.stage_rows.begins[member];
    post(channel, member, inbox.returned(channel.self, own_row) + word, result);
  });

  await_signals(channel, kCombine);
  for_each_segment(layer.own_rows, words, [&](int row, int word) {
    const int holder = holder_of_choice(layer, layer.choices, row);
    uint32_t senders = 0;  // Four bits each, in the order of their first choices.
    uint32_t seen = 0;
    for (int choice = 0; choice < inbox.top_k; ++choice) {
      const uint32_t member = __shfl_sync(kWholeWarp, holder, choice);
      if (member == kMostPeers) continue;
      if ((seen >> member & 1) == 0) senders |= member << 4 * __popc(seen);
      seen |= 1U << member;
    }
    if (word >= words || seen == 0) return;
    uint4& out = layer.out[int64_t{row} * words + word];
    out = take_sum(channel, out, __popc(seen), [&](int i) {
      const int member = senders >> 4 * i & 15;
      return from(channel, member, inbox.returned(member, row) + word);
    });
  });
}

Layer layer_of(const ExchangeLaunch& exchange) {
  const ExchangeBuffers& rows = exchange.rows;
  Layer layer{.inbox = exchange.inbox,
              .own_rows = rows.shares[exchange.channel.self],
              .scale_format = rows.fp8.value_or(ScaleFormat::kFloat32),
              .in = static_cast<const uint4*>(rows.in),
              .choices = static_cast<const uint32_t*>(rows.experts),
              .weights = static_cast<const uint32_t*>(rows.weights),
              .out = static_cast<uint4*>(rows.out),
              .received = static_cast<uint4*>(rows.received),
              .received_choices = static_cast<uint32_t*>(rows.received_experts),
              .received_weights = static_cast<uint32_t*>(rows.received_weights),
              .results = static_cast<const uint4*>(rows.results)};
  const int members = exchange.inbox.members;
  layer.experts.begins[0] = exchange.inbox.first_expert;
  for (int member = 0; member < kMostPeers; ++member) {
    layer.experts.begins[member + 1] =
        exchange.inbox.first_expert + split(exchange.inbox.experts, members, member).end;
    layer.stage_rows.begins[member + 1] =
        layer.stage_rows.begins[member] + (member < members ? rows.shares[member] : 0);
  }
  return layer;
}

}  // namespace

void launch_send(const ExchangeLaunch& exchange) {
  const Layer layer = layer_of(exchange);
  launch(exchange.rows.fp8 ? send_rows<true> : send_rows<false>,
         layer.own_rows * segments_in(dispatched_words(layer.inbox, exchange.rows.fp8.has_value())),
         kThreads, exchange.channel, layer);
}

void launch_receive(const ExchangeLaunch& exchange) {
  const Layer layer = layer_of(exchange);
  launch(exchange.rows.fp8 ? receive_rows<true> : receive_rows<false>, layer.stage_rows.end(),
         kThreads, exchange.channel, layer);
}

void launch_combine(const ExchangeLaunch& exchange) {
  const Layer layer = layer_of(exchange);
  launch(combine_rows, layer.stage_rows.end() * segments_in(layer.inbox.row_words), kThreads,
         exchange.channel, layer);
}

}  // namespace lockstep::comm
