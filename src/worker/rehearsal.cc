#include "worker/rehearsal.h"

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

StepShape shape_of_round(const Layout& layout, int32_t round, int64_t width) {
  StepShape shape{.lanes = std::vector<LaneRows>(layout.lanes)};
  const auto full = [&](int64_t rows) {
    return static_cast<int32_t>(std::clamp<int64_t>(kMostValues / width / layout.lanes, 1, rows));
  };
  if (round == 2) shape.lanes.back() = {1, 1};
  if (round == 3) {
    std::ranges::fill(shape.lanes, LaneRows{full(layout.limits.max_step_tokens),
                                            full(layout.limits.max_samples)});
  }
  return shape;
}

Call call_of(const Collective& collective, const std::string& op, int32_t round) {
  Call call{.group = collective.group, .op = op, .round = round};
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

// Made-up routing: lane 0 sends every row to the last member, and the others spread theirs.
Traffic traffic_for(const Layout& layout, const Group& group, RankId rank, const StepShape& shape) {
  const auto rows = [&](RankId from, int to) {
    const Place place = layout.place_of(from);
    const int64_t share =
        split(shape.lanes[place.lane].tokens, layout.lane_width, place.index).size();
    const int64_t skewed = to == group.size() - 1 ? share : 0;
    return static_cast<int32_t>(place.lane == 0 ? skewed : split(share, group.size(), to).size());
  };
  Traffic traffic;
  for (int member = 0; member < group.size(); ++member) {
    traffic.sent.push_back(rows(rank, member));
    traffic.received.push_back(rows(group.members[member], group.index_of(rank)));
  }
  return traffic;
}

// One round of one op, as this rank sees it.
class Round {
 public:
  Round(const Layout& layout, const Program& program, const op::Start& start,
        const StepShape& shape, const Traffic& traffic)
      : program_(program),
        start_(start),
        group_(layout.groups[start.group.value]),
        self_(group_.index_of(program.rank)),
        exchange_(exchange_of(layout, program, start, shape, traffic)) {}

  void send(Backend& backend) const {
    const Buffer& in = program_[start_.in];
    const std::vector<float> values = given();
    const int64_t count = std::ssize(values);
    if (count == 0) return;
    backend.write({start_.in, exchange_.in_offset / in.cols, count / in.cols, in.cols},
                  encode(values).data());
  }

  void check(Backend& backend, const std::string& name) const {
    const std::vector<float> values = expected();
    if (values.empty()) return;
    const std::string wanted = encode(values);
    const int64_t cols = program_[start_.out].cols;
    std::string got(wanted.size(), '\0');
    backend.read({start_.out, exchange_.out_offset / cols, std::ssize(values) / cols, cols},
                 got.data());
    if (got == wanted) return;
    fail(ErrorKind::kPeer,
         "a rehearsal of {} on the group for {} delivered wrong data, from byte {} of {}: check "
         "the links between its {} ranks",
         name, group_.purpose,
         std::mismatch(got.begin(), got.end(), wanted.begin()).first - got.begin(), got.size(),
         group_.size());
  }

 private:
  int64_t before(int member) const {
    int64_t total = 0;
    for (int i = 0; i < member; ++i) total += exchange_.counts[i];
    return total;
  }

  std::vector<float> given() const {
    std::vector<float> values;
    if (op::is_all_to_all(start_.pattern)) {
      for (int member = 0; member < group_.size(); ++member) {
        append_piece(self_ * group_.size() + member, exchange_.counts[member], values);
      }
    } else {
      const bool whole = start_.pattern == op::Pattern::kReduceScatter;
      append_piece(self_, whole ? before(group_.size()) : exchange_.counts[self_], values);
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
                     (pairwise ? exchange_.arrivals : exchange_.counts)[member], values);
      }
      return values;
    }
    const bool sums = start_.pattern == kAllReduce || start_.pattern == kReduceScatter;
    const int64_t first = start_.pattern == kReduceScatter ? before(self_) : 0;
    values.resize(exchange_.counts[self_]);
    for (int member = 0; member < (sums ? group_.size() : 1); ++member) {
      for (int64_t i = 0; i < std::ssize(values); ++i) values[i] += payload(member, first + i);
    }
    return values;
  }

  // Integers are only ever copied, so the bits of floats serve for them.
  std::string encode(const std::vector<float>& values) const {
    const DType dtype = program_[start_.in].dtype;
    std::string bytes(values.size() * size_of(dtype), '\0');
    convert(values.data(), DType::kF32, bytes.data(), dtype == DType::kI32 ? DType::kF32 : dtype,
            std::ssize(values));
    return bytes;
  }

  const Program& program_;
  const op::Start& start_;
  const Group& group_;
  int self_;
  Exchange exchange_;
};

}  // namespace

void Rehearsal::run() const {
  const std::vector<int32_t> ops = rehearsed_ops(program);
  for (int32_t round = 1; round <= kRehearsalRounds; ++round) {
    saboteur.begin_step(round, {});
    page.progress.step = round;
    for (const int32_t op : ops) run(round, op);
  }
  page.progress.op = kNoOp;
  page.progress.step = 0;
}

void Rehearsal::run(int32_t round, int32_t index) const {
  const Op& op = program.ops[index];
  const auto& start = std::get<op::Start>(op.body);
  const Group& group = layout.groups[start.group.value];
  // A gather's output is as wide as all of its inputs together.
  const int64_t width =
      program[start.in].cols * (start.pattern == op::Pattern::kGather ? group.size() : 1);
  const StepShape shape = shape_of_round(layout, round, width);
  const Traffic traffic = traffic_for(layout, group, program.rank, shape);
  const Round payloads(layout, program, start, shape, traffic);
  page.progress.op = index;
  payloads.send(backend);

  Collective collective = executor.collective(start, shape, traffic);
  saboteur.after_op(index, backend);
  if (!saboteur.alter(index, collective)) return;
  announce(call_of(collective, op.name, round));
  {
    const ActivityScope waiting(page.vitals, Activity::kAwaitingPeers);
    transport.finish(transport.start(collective));
    // Reading nothing waits for the device, so that the rank is inside the last call it announced.
    char nothing = 0;
    backend.read({start.in, 0, 0, 1}, &nothing);
  }
  payloads.check(backend, op.name);
}

}  // namespace lockstep
