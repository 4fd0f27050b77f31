#include "worker/rehearsal.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/error.h"
#include "base/random.h"
#include "program/exchange.h"

namespace lockstep {
namespace {

// Enough to pass the transports' thresholds for large messages without slowing start-up.
constexpr LaneRows kMostRows{.tokens = 128, .samples = 2};

std::vector<StepShape> rounds_for(const Layout& layout) {
  const LaneRows full{std::min(kMostRows.tokens, layout.limits.max_step_tokens),
                      std::min(kMostRows.samples, layout.limits.max_samples)};
  const StepShape empty{.lanes = std::vector<LaneRows>(layout.lanes)};
  StepShape skewed = empty;
  skewed.lanes.back() = {1, 1};
  return {empty, skewed, {.lanes = std::vector(layout.lanes, full)}};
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

void rehearse(const Layout& layout, const Program& program, const Executor& executor,
              Backend& backend, Transport& transport) {
  // The verifier has shown these to be the same on every member, so all skip the same repeats.
  std::set<std::tuple<GroupId, op::Pattern, DType, int64_t>> seen;
  for (const Op& op : program.ops) {
    const auto* start = std::get_if<op::Start>(&op.body);
    if (start == nullptr) continue;
    const Buffer& in = program[start->in];
    if (!seen.emplace(start->group, start->pattern, in.dtype, in.cols).second) continue;
    for (const StepShape& shape : rounds_for(layout)) {
      const Traffic traffic =
          traffic_for(layout, layout.groups[start->group.value], program.rank, shape);
      const Round round(layout, program, *start, shape, traffic);
      round.send(backend);
      transport.finish(transport.start(executor.collective(*start, shape, traffic)));
      round.check(backend, op.name);
    }
  }
}

}  // namespace lockstep
