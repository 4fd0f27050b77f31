#include "bench/loopback.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/random.h"
#include "comm/nccl_settings.h"
#include "program/cost.h"
#include "program/exchange.h"
#include "program/micro_batches.h"
#include "program/packet.h"

namespace lockstep {
namespace {

// More than a GPU's L2 cache holds.
constexpr int64_t kGpuPoolBytes = 64 << 20;
constexpr int64_t kCpuPoolBytes = 1 << 20;
constexpr int64_t kPoolCols = 1024;

int64_t sum_of(const std::vector<int64_t>& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

std::vector<int64_t> times(std::vector<int64_t> counts, int64_t factor) {
  for (int64_t& count : counts) count *= factor;
  return counts;
}

}  // namespace

Loopback::Loopback(const Layout& layout, Program& program, SyntheticRouting routing, int64_t bytes)
    : layout_(layout),
      program_(program),
      routing_(std::move(routing)),
      hit_rate_(routing_.hit_rate(routing_.own)),
      whole_pieces_(comm::gin_is_turned_off()) {
  if (layout.world_size() == 1) return;
  const auto add = [&](DType dtype, int64_t size, int64_t cols) {
    const int64_t rows = std::max<int64_t>(1, size / size_of(dtype) / cols);
    return pools_.emplace_back(
        program.add({"the peers' stand-in", Storage::kState, dtype, Rows::kFixed, rows, cols}));
  };
  const int64_t pool = layout.device == Device::kCuda ? kGpuPoolBytes : kCpuPoolBytes;
  activations_ = add(layout.activation_dtype, pool, kPoolCols);
  floats_ = add(DType::kF32, pool, kPoolCols);
  choices_ = add(DType::kI32, std::ssize(routing_.choices) * 4, routing_.top_k);
  own_choices_ =
      add(DType::kI32, std::ssize(routing_.rows_choosing(routing_.own)) * 4, routing_.top_k);
  logical_choices_ = add(DType::kI32, std::ssize(routing_.choices) * 4, routing_.top_k);
  first_positions_ = add(DType::kI32, kCpuPoolBytes, kPoolCols);
  for (const Op& op : program.ops) {
    if (const auto* write = std::get_if<op::WritePackets>(&op.body)) packing_ = write;
    if (const auto* read = std::get_if<op::ReadPackets>(&op.body)) rail_arrivals_ = read->arrivals;
  }
  if (packing_ != nullptr) {
    packets_ = add(DType::kI32, pool, program[packing_->packets].cols);
    for (int node = 0; node < layout.rail_nodes; ++node)
      node_rates_.push_back(routing_.hit_rate(experts_on(node)));
  }
  sink_ = add(DType::kF32, std::max(pool, bytes - pool_bytes()), kPoolCols);
}

int64_t Loopback::pool_bytes() const {
  int64_t bytes = 0;
  for (const BufferId id : pools_) bytes += program_[id].bytes();
  return bytes;
}

void Loopback::fill_pools(Backend& backend) {
  backend_ = &backend;
  if (pools_.empty()) return;
  const auto all_of = [&](BufferId id) {
    return Block{id, 0, program_[id].capacity, program_[id].cols};
  };
  std::vector<BufferId> random = {activations_, floats_};
  for (const Op& op : program_.ops) {
    // Only some of these rows arrive in a step, and the experts may read any.
    const auto* dispatch = std::get_if<op::Dispatch>(&op.body);
    if (dispatch != nullptr && uses_peer_memory(op.body) && random.back() != dispatch->out.values) {
      random.push_back(dispatch->out.values);
    }
  }
  for (const BufferId id : random) {
    backend.fill_random(all_of(id), {static_cast<uint64_t>(id.value), 0, program_[id].cols, 0, 1});
  }
  backend.write(all_of(first_positions_), std::vector<std::byte>(kCpuPoolBytes).data());
  if (!routing_.choices.empty()) {
    backend.write(all_of(choices_), routing_.choices.data());
    backend.write(all_of(logical_choices_), routing_.logical_choices.data());
  }
  if (hit_rate_ > 0)
    backend.write(all_of(own_choices_), routing_.rows_choosing(routing_.own).data());
  if (packing_ != nullptr) fill_rail_pool();
}

Range Loopback::experts_on(int node) const {
  return experts_of_node(packing_->expert_count, layout_.rail_nodes, layout_.rails(), node);
}

void Loopback::fill_rail_pool() {
  const Buffer& pool = program_[packets_];
  const Packet packet = Packet::of(program_, packing_->in, packing_->fp8.has_value());
  const std::vector<int32_t> choices = routing_.rows_choosing(experts_on(own_node()));
  // These bits are small numbers in every type.
  std::vector<uint32_t> words(pool.capacity * pool.cols);
  for (int64_t i = 0; i < std::ssize(words); ++i)
    words[i] = (random_bits(1, i) & 0x83838383U) | 0x3c3c3c3cU;
  for (int64_t row = 0; row < pool.capacity && !choices.empty(); ++row) {
    std::copy_n(choices.begin() + row * packet.top_k % std::ssize(choices), packet.top_k,
                words.begin() + row * pool.cols + packet.choices() / 4);
  }
  backend_->write({packets_, 0, pool.capacity, pool.cols}, words.data());
}

std::vector<int32_t> Loopback::rail_rows(MicroBatch part, bool arriving) const {
  const StepShape shape = shape_of(part, layout_, shape_);
  const Group& rail = layout_.groups[layout_.rail_group(layout_.place_of(program_.rank)).value];
  std::vector<int32_t> rows;
  for (int node = 0; node < rail.size(); ++node) {
    const auto tokens = static_cast<double>(
        share_of(layout_, arriving ? rail.members[node] : program_.rank, shape).size());
    rows.push_back(
        static_cast<int32_t>(std::lround(tokens * node_rates_[arriving ? own_node() : node])));
  }
  return rows;
}

void Loopback::begin_step(const StepShape& shape) {
  const bool same_rows = shape.lanes == shape_.lanes && shape.pass == shape_.pass;
  shape_ = shape;
  loads_.clear();
  if (packing_ == nullptr || same_rows) return;
  const bool halves = layout_.passes().at(shape.pass).overlap_tokens > 0;
  backend_->write({rail_arrivals_, 0, 1, layout_.rail_nodes},
                  rail_rows(halves ? MicroBatch::kFirst : MicroBatch::kWhole, true).data());
  backend_->write({rail_arrivals_, 1, 1, layout_.rail_nodes},
                  rail_rows(MicroBatch::kSecond, true).data());
}

void Loopback::copy_out(const void* from, int64_t bytes, bool over_peers) {
  const int64_t room = program_[sink_].bytes();
  for (int64_t done = 0; done < bytes; done += room) {
    backend_->copy(backend_->address(sink_), static_cast<const std::byte*>(from) + done,
                   std::min(room, bytes - done), over_peers);
  }
}

// Each copy begins at another row of the pool, so that no two layers route alike.
void Loopback::copy_in(void* to, BufferId pool, int64_t bytes, bool over_peers) {
  const Buffer& source = program_[pool];
  const int64_t spare_rows = std::max<int64_t>(0, source.bytes() - bytes) / source.row_bytes();
  const auto row = static_cast<int64_t>(random_bits(0, ++copies_) % (spare_rows + 1));
  const auto* from = static_cast<const std::byte*>(backend_->address(pool));
  for (int64_t done = 0; done < bytes; done += source.bytes()) {
    backend_->copy(static_cast<std::byte*>(to) + done, from + row * source.row_bytes(),
                   std::min(source.bytes(), bytes - done), over_peers);
  }
}

void Loopback::add_pairs(const Group& group, const std::vector<int64_t>& sent,
                         const std::vector<int64_t>& received) {
  LinkLoad out;
  LinkLoad in;
  for (int member = 0; member < group.size(); ++member) {
    const RankId peer = group.members[member];
    if (peer == program_.rank) continue;
    const bool near = layout_.node_of(peer) == layout_.node_of(program_.rank);
    (near ? out.within_node : out.between_nodes) += static_cast<double>(sent[member]);
    (near ? in.within_node : in.between_nodes) += static_cast<double>(received[member]);
    out.spans_nodes |= !near;
  }
  loads_.push_back({std::max(out.within_node, in.within_node),
                    std::max(out.between_nodes, in.between_nodes), out.spans_nodes});
}

// An all-gather of so many bytes, at its best: they enter a node once, spread over its GPUs.
void Loopback::add_ring(const Group& group, int64_t bytes) {
  const auto near = static_cast<double>(std::ranges::count_if(group.members, [&](RankId peer) {
    return layout_.node_of(peer) == layout_.node_of(program_.rank);
  }));
  const double far = group.size() - near;
  const auto all = static_cast<double>(bytes);
  loads_.push_back({all * (near - 1) / near, all * far / group.size() / near, far > 0});
}

void Loopback::answer_counts(const Collective& collective) {
  for (const Op& op : program_.ops) {
    const auto* dispatch = std::get_if<op::Dispatch>(&op.body);
    if (dispatch == nullptr || dispatch->exchange.group != collective.group) continue;
    if (dispatch->exchange.hop == op::Hop::kRail) return;  // begin_step() has answered.
    const bool drafting = program_.ops[collective.op].round > 0;
    const StepShape shape = drafting ? shape_of_draft_round(layout_, shape_) : shape_;
    std::vector<int32_t> arrivals;
    for (const RankId member : layout_.groups[collective.group.value].members) {
      const Range rows = rows_to_send(layout_, dispatch->exchange.hop, member, shape);
      arrivals.push_back(
          static_cast<int32_t>(std::lround(static_cast<double>(rows.size()) * hit_rate_)));
    }
    return backend_->write({dispatch->arrivals, 0, 1, std::ssize(arrivals)}, arrivals.data());
  }
}

// Whole pieces are copied, as they are into and out of the network adapter's memory.
void Loopback::cross_rail(const Collective& c) {
  const bool outward = c.pattern == op::Pattern::kDispatch;
  const int64_t width = size_of(c.dtype);
  const auto bytes_of = [&](const std::vector<int64_t>& counts, bool arriving) {
    if (c.rows_to == nullptr || whole_pieces_) return times(counts, width);
    const std::vector<int32_t> rows = rail_rows(program_.ops[c.op].micro_batch, arriving);
    return times({rows.begin(), rows.end()}, c.row_elements * width);
  };
  add_pairs(layout_.groups[c.group.value], bytes_of(c.counts, !outward),
            bytes_of(c.arrivals, outward));
  if (c.rows_to != nullptr && !whole_pieces_) loads_.back().background_op = c.op;
  copy_out(c.in, sum_of(c.in_rooms) * width);
  copy_in(c.out, outward ? packets_ : pool_of(c.dtype), sum_of(c.out_rooms) * width);
}

Transport::Ticket Loopback::start(const Collective& c) {
  using enum op::Pattern;
  if (!c.in_rooms.empty()) {
    cross_rail(c);
    return 0;
  }
  const Group& group = layout_.groups[c.group.value];
  const int self = group.index_of(program_.rank);
  const std::vector<int64_t> counts = times(c.counts, size_of(c.dtype));
  int64_t sent = counts[self];
  int64_t received = counts[self];
  if (op::is_all_to_all(c.pattern)) {
    const std::vector<int64_t> arrivals = times(c.arrivals, size_of(c.dtype));
    add_pairs(group, counts, arrivals);
    sent = sum_of(counts);
    received = sum_of(arrivals);
  } else if (c.pattern == kGather || c.pattern == kTransfer) {
    std::vector<int64_t> with_first(counts.size());
    with_first[0] = counts[self];
    add_pairs(group, self == 0 ? counts : with_first, self == 0 ? counts : with_first);
    if (c.pattern == kGather) received = sum_of(counts);
    ((self == 0) == (c.pattern == kGather) ? sent : received) = 0;
  } else {
    if (c.pattern == kAllGather) received = sum_of(counts);
    if (c.pattern == kReduceScatter) sent = sum_of(counts);
    add_ring(group, std::max(sent, received) * (c.pattern == kAllReduce ? 2 : 1));
  }
  copy_out(c.in, sent);
  if (c.pattern == kCounts) {
    answer_counts(c);
  } else if (c.pattern == kTransfer && c.dtype == DType::kI32) {
    copy_in(c.out, first_positions_, received);
  } else if (c.pattern == kAllGather && c.dtype == DType::kI32) {
    copy_in(c.out, logical_choices_, received);  // For op::Route::given.
  } else if (c.pattern != kBroadcast) {  // Sampled tokens stay as they are, and so in range.
    copy_in(c.out, c.dtype == DType::kI32 ? own_choices_ : pool_of(c.dtype), received);
  }
  return 0;
}

// Of the whole stage's rows, those that choose this rank's experts.
int64_t Loopback::arriving_rows(const ExchangeBuffers& rows) const {
  return std::lround(std::accumulate(rows.shares.begin(), rows.shares.end(), 0) * hit_rate_);
}

// Returns the bytes of those rows. As many are taken to go the other way.
int64_t Loopback::add_exchange(int32_t op, const ExchangeBuffers& rows, int64_t row_bytes) {
  std::vector<int64_t> bytes;
  for (const int64_t share : rows.shares) {
    bytes.push_back(std::lround(static_cast<double>(share * row_bytes) * hit_rate_));
  }
  add_pairs(layout_.groups[group_of(program_.ops[op].body).value], bytes, bytes);
  return arriving_rows(rows) * row_bytes;
}

void Loopback::all_reduce(int32_t /*op*/, const Collective& c) {
  const int64_t bytes = c.counts.front() * size_of(c.dtype);
  add_ring(layout_.groups[c.group.value], 2 * bytes);
  copy_out(c.in, bytes, true);
  copy_in(c.out, pool_of(c.dtype), bytes, true);
}

void Loopback::send(int32_t op, const ExchangeBuffers& rows) {
  const auto& dispatch = std::get<op::Dispatch>(program_.ops[op].body);
  const int64_t bytes = dispatched_row_bytes(program_, dispatch);
  copy_out(backend_->address(activations_),
           std::min(add_exchange(op, rows, bytes), program_[activations_].bytes()), true);
}

void Loopback::receive(int32_t op, const ExchangeBuffers& rows) {
  const op::RoutedRows& out = std::get<op::Dispatch>(program_.ops[op].body).out;
  const int64_t stage_rows = std::accumulate(rows.shares.begin(), rows.shares.end(), 0);
  copy_in(rows.received_experts, choices_, stage_rows * program_[out.experts].row_bytes(), true);
  copy_in(rows.received_weights, floats_, stage_rows * program_[out.weights].row_bytes(), true);
  copy_in(rows.received, activations_, arriving_rows(rows) * program_[out.values].row_bytes(),
          true);
}

void Loopback::combine(int32_t op, const ExchangeBuffers& rows) {
  const auto& combine = std::get<op::Combine>(program_.ops[op].body);
  const int64_t bytes = program_[combine.in].row_bytes();
  const int self = layout_.groups[combine.exchange.group.value].index_of(program_.rank);
  copy_out(rows.results, add_exchange(op, rows, bytes), true);
  copy_in(rows.out, activations_, rows.shares[self] * bytes, true);
}

}  // namespace lockstep
