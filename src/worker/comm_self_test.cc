#include "worker/comm_self_test.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/random.h"
#include "control/rehearsed_ops.h"
#include "program/exchange.h"

namespace lockstep {
namespace {

// A full batch is cut to this many values in one buffer, which the host has to make and check. That
// is far past the sizes at which transports change protocol.
constexpr int64_t kMostValues = 1 << 22;
constexpr const char* kThroughPeers = " through peer memory";

StepShape shape_of_round(const Layout& layout, int32_t round, int64_t width, int32_t most_tokens) {
  StepShape shape{.lanes = std::vector<LaneRows>(layout.lanes)};
  const auto full = [&](int64_t rows) {
    return static_cast<int32_t>(std::clamp<int64_t>(kMostValues / width / layout.lanes, 1, rows));
  };
  if (round == 2) shape.lanes.back() = {1, 1};
  if (round == 3) {
    std::ranges::fill(shape.lanes, LaneRows{full(most_tokens), full(layout.limits.max_samples)});
  }
  return shape;
}

// In the last round, every rank of the stage gives an expert to the next.
StepShape moves_of_round(const Layout& layout, RankId rank, int32_t round) {
  const int ranks = layout.stage_width();
  const auto first_of = [&](int index) {
    return static_cast<int32_t>(
        split(layout.balancing.physical_experts, ranks, index % ranks).begin);
  };
  ExpertMove move{static_cast<int32_t>(layout.stage_layers[layout.place_of(rank).stage].begin)};
  for (int index = 0; index < ranks && round == kRehearsalRounds; ++index) {
    move.copies.push_back({first_of(index), first_of(index + 1)});
  }
  return {.lanes = std::vector<LaneRows>(layout.lanes), .move = std::move(move)};
}

SelfTestCall call_of(const Collective& collective, const std::string& op, int32_t round) {
  SelfTestCall call{.group = collective.group, .op = op, .round = round};
  const int64_t width = size_of(collective.dtype);
  const std::vector<int64_t>& counts = collective.counts;
  if (op::is_all_to_all(collective.pattern)) {
    for (const int64_t count : counts) call.bytes_to.push_back(count * width);
    for (const int64_t count : collective.arrivals) call.bytes_from.push_back(count * width);
  } else if (op::moves_shares(collective.pattern) || collective.pattern == op::Pattern::kGather) {
    call.bytes = std::accumulate(counts.begin(), counts.end(), int64_t{0}) * width;
  } else {
    call.bytes = counts[0] * width;
  }
  return call;
}

// The value at `index` of a piece. Sums of such bits are exact in any type.
float payload(int piece, int64_t index) {
  return static_cast<float>(random_bits(piece, index) & 1);
}

void append_piece(int piece, int64_t count, std::vector<float>& values) {
  for (int64_t i = 0; i < count; ++i) values.push_back(payload(piece, i));
}

// Made-up routing: lane 0 sends every row to the last member, and the others spread theirs. On a
// rail, every piece is full.
RowCounts made_up_counts(const Layout& layout, const Group& group, RankId rank,
                         const StepShape& shape) {
  const GroupId rail = layout.rail_group(layout.place_of(rank));
  const auto rows = [&](RankId from, int to) {
    const Place place = layout.place_of(from);
    const int64_t share = share_of(layout, from, shape).size();
    if (rail.valid() && &group == &layout.groups[rail.value]) return static_cast<int32_t>(share);
    const int64_t skewed = to == group.size() - 1 ? share : 0;
    return static_cast<int32_t>(place.lane == 0 ? skewed : split(share, group.size(), to).size());
  };
  RowCounts counted;
  for (int member = 0; member < group.size(); ++member) {
    counted.sent.push_back(rows(rank, member));
    counted.received.push_back(rows(group.members[member], group.index_of(rank)));
  }
  return counted;
}

// Integers are only ever copied, so the bits of floats serve for them.
std::string encode(const std::vector<float>& values, DType dtype) {
  std::string bytes(values.size() * size_of(dtype), '\0');
  convert(values.data(), DType::kF32, bytes.data(), dtype == DType::kI32 ? DType::kF32 : dtype,
          std::ssize(values));
  return bytes;
}

void expect_delivery(Backend& backend, const Block& block, const std::string& wanted,
                     const std::string& name, const Group& group) {
  std::string got(wanted.size(), '\0');
  backend.read(block, got.data());
  if (got == wanted) return;
  fail(ErrorKind::kPeer,
       "a rehearsal of {} on the group for {} delivered wrong data, from byte {} of {}: check "
       "the links between its {} ranks",
       name, group.purpose,
       std::mismatch(got.begin(), got.end(), wanted.begin()).first - got.begin(), got.size(),
       group.size());
}

// One round of one op, as this rank sees it.
class CheckedPayloads {
 public:
  CheckedPayloads(const Layout& layout, const Program& program, const op::Start& start,
                  const StepShape& shape, const RowCounts& counted)
      : program_(program),
        start_(start),
        group_(layout.groups[start.group.value]),
        self_(group_.index_of(program.rank)),
        sizes_(collective_sizes(layout, program, start, shape, counted)) {}

  void send(Backend& backend) const {
    const Buffer& in = program_[start_.in];
    const std::vector<float> values = given();
    const int64_t count = std::ssize(values);
    if (count == 0) return;
    backend.write({start_.in, sizes_.in_offset / in.cols, count / in.cols, in.cols},
                  encode(values, in.dtype).data());
  }

  void check(Backend& backend, const std::string& name) const {
    const std::vector<float> values = expected();
    if (values.empty()) return;
    const Buffer& out = program_[start_.out];
    expect_delivery(
        backend,
        {start_.out, sizes_.out_offset / out.cols, std::ssize(values) / out.cols, out.cols},
        encode(values, out.dtype), name, group_);
  }

 private:
  int64_t before(int member) const {
    int64_t total = 0;
    for (int i = 0; i < member; ++i) total += sizes_.counts[i];
    return total;
  }

  std::vector<float> given() const {
    std::vector<float> values;
    if (op::is_all_to_all(start_.pattern)) {
      for (int member = 0; member < group_.size(); ++member) {
        append_piece(self_ * group_.size() + member, sizes_.counts[member], values);
      }
    } else {
      const bool whole = start_.pattern == op::Pattern::kReduceScatter;
      append_piece(self_, whole ? before(group_.size()) : sizes_.counts[self_], values);
    }
    return values;
  }

  std::vector<float> expected() const {
    using enum op::Pattern;
    std::vector<float> values;
    if (start_.pattern == kGather && self_ != 0) return values;
    const bool pairwise = op::is_all_to_all(start_.pattern);
    if (pairwise || start_.pattern == kGather || start_.pattern == kAllGather) {
      for (int member = 0; member < group_.size(); ++member) {
        append_piece(pairwise ? member * group_.size() + self_ : member,
                     (pairwise ? sizes_.arrivals : sizes_.counts)[member], values);
      }
      return values;
    }
    const bool sums = start_.pattern == kAllReduce || start_.pattern == kReduceScatter;
    const int64_t first = start_.pattern == kReduceScatter ? before(self_) : 0;
    values.resize(sizes_.counts[self_]);
    for (int member = 0; member < (sums ? group_.size() : 1); ++member) {
      for (int64_t i = 0; i < std::ssize(values); ++i) values[i] += payload(member, first + i);
    }
    return values;
  }

  const Program& program_;
  const op::Start& start_;
  const Group& group_;
  int self_;
  CollectiveSizes sizes_;
};

}  // namespace

void CommSelfTest::run() const {
  const std::vector<int32_t> ops = rehearsed_ops(program);
  const int64_t passes =
      std::ssize(layout.passes());  // Fewer than the Program's, without peer memory.
  for (int32_t round = 1; round <= kRehearsalRounds; ++round) {
    injector.begin_step(round, {}, 0);
    page.progress.step = round;
    for (const int32_t index : ops) {
      const op::Any& body = program.ops[index].body;
      if (program.pass_of(index) >= passes) continue;
      page.progress.op = index;
      injector.after_op(index, backend);
      if (uses_peer_memory(body) && exchange_of(body) != nullptr) run_peer_exchange(round, index);
      for (const op::Start& start : collectives_of(body)) run_collective(round, index, start);
    }
  }
  page.progress.op = kNoOp;
  page.progress.step = 0;
}

int32_t CommSelfTest::most_tokens(int32_t index) const {
  return layout.passes().at(program.pass_of(index)).max_tokens;
}

void CommSelfTest::run_collective(int32_t round, int32_t index, const op::Start& start) const {
  const std::string& name = program.ops[index].name;
  const Group& group = layout.groups[start.group.value];
  // A gather's output is as wide as all of its inputs together.
  const int64_t width =
      program[start.in].cols * (start.pattern == op::Pattern::kGather ? group.size() : 1);
  const StepShape shape = start.pattern == op::Pattern::kMove
                              ? moves_of_round(layout, program.rank, round)
                              : shape_of_round(layout, round, width, most_tokens(index));
  const RowCounts counted = made_up_counts(layout, group, program.rank, shape);
  const CheckedPayloads payloads(layout, program, start, shape, counted);
  payloads.send(backend);
  if (start.rows_to.valid()) {
    const bool outward = start.pattern == op::Pattern::kDispatch;
    backend.write({start.rows_to, 0, 1, group.size()},
                  (outward ? counted.sent : counted.received).data());
    if (!outward) backend.write({start.rows_from, 0, 1, group.size()}, counted.sent.data());
  }

  Collective collective = executor.resolve(index, start, shape, counted);
  if (!injector.alter(index, collective)) return;
  announce(call_of(collective, start.peer_memory ? name + kThroughPeers : name, round));
  wait_inside(start.in, [&] {
    if (start.peer_memory) return peers->all_reduce(index, collective);
    transport.finish(transport.start(collective));
  });
  payloads.check(backend, name);
}

// Each row goes to one member, which returns it as it came. FP8 holds these values exactly.
void CommSelfTest::run_peer_exchange(int32_t round, int32_t index) const {
  int32_t combine_index = index;
  while (!std::holds_alternative<op::Combine>(program.ops.at(combine_index).body)) ++combine_index;
  const auto& dispatch = std::get<op::Dispatch>(program.ops[index].body);
  const BufferId out = std::get<op::Combine>(program.ops[combine_index].body).out;
  const Buffer& in = program[dispatch.in.values];
  const StepShape shape = shape_of_round(layout, round, in.cols, most_tokens(index));
  const Range share = rows_to_send(layout, dispatch.exchange.hop, program.rank, shape);
  const auto block = [&](BufferId id) {
    return Block{id, share.begin, share.size(), program[id].cols};
  };

  std::vector<float> values;
  append_piece(program.rank.value, share.size() * in.cols, values);
  const std::string sent = encode(values, in.dtype);
  const op::Exchange& exchange = dispatch.exchange;
  const Group& group = layout.groups[exchange.group.value];
  std::vector<int32_t> choices;
  for (int64_t row = 0; row < share.size(); ++row) {
    const int64_t member = row % std::clamp(exchange.expert_count, 1, group.size());
    const int64_t expert = split(exchange.expert_count, group.size(), member).begin;
    choices.insert(choices.end(), program[dispatch.in.experts].cols,
                   static_cast<int32_t>(exchange.first_expert + expert));
  }
  if (!share.empty()) {
    backend.write(block(dispatch.in.values), sent.data());
    backend.write(block(dispatch.in.experts), choices.data());
    backend.write(block(out), std::string(sent.size(), '\0').data());
  }

  const ExchangeBuffers outward = executor.resolve(index, shape);
  ExchangeBuffers back = executor.resolve(combine_index, shape);
  back.results = outward.received;
  const std::string name = program.ops[index].name + kThroughPeers;
  announce({.group = exchange.group, .op = name, .round = round});
  wait_inside(out, [&] {
    peers->send(index, outward);
    peers->receive(index, outward);
    peers->combine(combine_index, back);
  });
  if (!share.empty() && exchange.expert_count > 0)
    expect_delivery(backend, block(out), sent, name, group);
}

void CommSelfTest::wait_inside(BufferId any, const std::function<void()>& call) const {
  const ActivityScope waiting(page.counters, Activity::kAwaitingPeers);
  call();
  char nothing = 0;
  backend.read({any, 0, 0, 1}, &nothing);
}

}  // namespace lockstep
