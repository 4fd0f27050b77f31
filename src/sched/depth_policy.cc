#include "sched/depth_policy.h"

#include <algorithm>
#include <bit>

#include "base/range.h"

namespace lockstep {
namespace {

constexpr size_t kSamplesToTrust = 2;
constexpr size_t kSamplesKept = 8;
// Contexts change, and with them every time. A change of this factor outdates all other sizes.
constexpr int64_t kStepsToForget = 4096;
constexpr float kDrift = 1.25F;
constexpr float kMargin = 1.02F;  // By which a depth must beat all lower ones.
// The least that a draft is taken to add to its row's time, until that has been measured.
constexpr float kLeastDraftCost = 0.1F;

// Four sizes for each doubling.
int32_t rounded(int32_t tokens) {
  const uint32_t unit = std::max(1U, std::bit_floor(static_cast<uint32_t>(tokens)) / 4);
  return static_cast<int32_t>(round_up(tokens, unit));
}

// The lower one, since disturbances only ever add time.
float lower_median(const std::deque<float>& samples) {
  std::vector sorted(samples.begin(), samples.end());
  std::ranges::sort(sorted);
  return sorted[(sorted.size() - 1) / 2];
}

}  // namespace

DepthPolicy::DepthPolicy(const Layout& layout)
    : speculation_(layout.speculation),
      max_drafts_(layout.limits.max_drafts),
      depths_(speculation_.depths()),
      graph_buckets_(layout.graph_buckets) {}

int32_t DepthPolicy::padded(int32_t rows) const {
  const auto bucket = std::ranges::lower_bound(graph_buckets_, rows);
  return bucket == graph_buckets_.end() ? rows : *bucket;
}

// Nothing if a step cannot have that depth.
std::optional<DepthPolicy::Option> DepthPolicy::option_at(int32_t depth,
                                                          std::span<const Forecast> lanes) const {
  const int32_t rounds = speculation_.rounds(depth);
  Option option{depth};
  int32_t chains = 0;
  int32_t tokens = 0;
  for (const Forecast& lane : lanes) {
    int32_t drafts = 0;
    option.tokens += static_cast<float>(lane.chains);
    for (int32_t i = 0; i < depth; ++i) {
      drafts += lane.drafts.at(i);
      option.tokens += lane.accepted.at(i);
    }
    if (drafts > max_drafts_) return {};
    chains = std::max(chains, lane.chains);
    tokens = std::max(tokens, lane.chains + drafts);
  }
  if (chains == 0 || padded(chains) * rounds > max_drafts_) return {};
  option.size = {rounds, rounded(rounds > 0 ? padded(chains) * (rounds + 1) : padded(tokens))};
  return option;
}

std::optional<float> DepthPolicy::seconds_of(StepSize size) const {
  const auto found = timings_.find(size);
  if (found == timings_.end()) return {};
  const Timing& timing = found->second;
  if (timing.recent.size() < kSamplesToTrust || steps_ - timing.step > kStepsToForget) return {};
  return timing.median;
}

int32_t DepthPolicy::choose(std::span<const Forecast> lanes, bool only_decodes) const {
  const std::optional<Option> plain = option_at(0, lanes);
  if (!plain) return 0;
  const std::optional<float> plain_seconds = seconds_of(plain->size);
  if (speculation_.adaptive && only_decodes && !plain_seconds) return 0;

  int32_t best = 0;
  float best_rate = plain->tokens;  // In the time of a plain step.
  for (const int32_t depth : std::span(depths_).subspan(1)) {
    const std::optional<Option> option = option_at(depth, lanes);
    if (!option) break;
    const float growth =
        static_cast<float>(option->size.second) / static_cast<float>(plain->size.second);
    const std::optional<float> seconds = seconds_of(option->size);
    const float cost =
        seconds && plain_seconds ? *seconds / *plain_seconds : 1 + kLeastDraftCost * (growth - 1);
    if (speculation_.adaptive && option->tokens / cost < best_rate * kMargin) continue;
    best = depth;
    best_rate = option->tokens / cost;
  }
  return best;
}

void DepthPolicy::on_plan(const StepShape& shape) {
  // After a shallower step, there are too few drafts to fill this one.
  const bool full = std::exchange(last_rounds_, shape.draft_rounds) >= shape.draft_rounds;
  const int32_t tokens = std::ranges::max(shape.lanes, {}, &LaneRows::tokens).tokens;
  in_flight_.emplace_back();
  if (full && shape.shape_class == ShapeClass::kDecode) {
    in_flight_.back() = {shape.draft_rounds, rounded(tokens)};
  }
}

void DepthPolicy::on_answer(float seconds) {
  const std::optional<StepSize> size = in_flight_.front();
  in_flight_.pop_front();
  ++steps_;
  if (!size || !(seconds > 0)) return;
  Timing& timing = timings_[*size];
  if (steps_ - timing.step > kStepsToForget) timing = {};
  timing.step = steps_;
  timing.recent.push_back(seconds);
  if (timing.recent.size() > kSamplesKept) timing.recent.pop_front();
  timing.median = lower_median(timing.recent);
  if (timing.recent.size() < kSamplesKept) return;
  if (timing.settled == 0) timing.settled = timing.median;
  if (timing.median < timing.settled * kDrift && timing.settled < timing.median * kDrift) return;
  timing.settled = timing.median;
  std::erase_if(timings_, [&](const auto& other) { return other.first != *size; });
}

}  // namespace lockstep
