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

// What `member` puts at `index` of its piece. Sums of such bits are exact in any type.
float payload(int member, int64_t index) {
  return static_cast<float>(random_bits(member, index) & 1);
}

// One round of one op, as this rank sees it.
class Round {
 public:
  Round(const Layout& layout, const Program& program, const op::Start& start,
        const StepShape& shape)
      : program_(program),
        start_(start),
        group_(layout.groups[start.group.value]),
        self_(group_.index_of(program.rank)),
        exchange_(exchange_of(layout, program, start, shape)) {}

  void send(Backend& backend) const {
    const Buffer& in = program_[start_.in];
    const int64_t count = start_.pattern == op::Pattern::kReduceScatter ? before(group_.size())
                                                                        : exchange_.counts[self_];
    if (count == 0) return;
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = payload(self_, i);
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

  std::vector<float> expected() const {
    using enum op::Pattern;
    std::vector<float> values;
    if (start_.pattern == kGather && self_ != 0) return values;
    if (start_.pattern == kGather || start_.pattern == kAllGather) {
      for (int member = 0; member < group_.size(); ++member) {
        for (int64_t i = 0; i < exchange_.counts[member]; ++i) values.push_back(payload(member, i));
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
      const Round round(layout, program, *start, shape);
      round.send(backend);
      transport.finish(transport.start(executor.collective(*start, shape)));
      round.check(backend, op.name);
    }
  }
}

}  // namespace lockstep
