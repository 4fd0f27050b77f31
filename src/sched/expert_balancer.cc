#include "sched/expert_balancer.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace lockstep {
namespace {

// A report makes a rank wait for its device, which it otherwise runs ahead of.
constexpr int32_t kStepsInSample = 100;

}  // namespace

StageRanks stage_ranks(const Layout& layout) {
  return {layout.stage_width(), static_cast<int32_t>(layout.ranks_of_node(0).size())};
}

ExpertBalancer::ExpertBalancer(const Layout& layout, ExpertPlacement placement)
    : layout_(layout),
      placement_(std::move(placement)),
      experts_(std::ranges::max(placement_.at(0)) + 1),
      status_{.rank_loads = std::vector<double>(layout.world_size())},
      tokens_(placement_.size(), std::vector<int64_t>(experts_)) {
  begin_epoch();
}

void ExpertBalancer::begin_epoch() {
  steps_in_sample_ = reports_due_ = 0;
  last_counts_.assign(layout_.world_size(), {});
  rank_tokens_.assign(placement_.size(), std::vector<int64_t>(layout_.stage_width()));
}

bool ExpertBalancer::on_step() {
  const int32_t interval = layout_.balancing.interval;
  allowance_ = layout_.balancing.layers_per_step;
  ++steps_in_window_;
  const bool due = ++steps_in_sample_ >= kStepsInSample ||
                   (interval > 0 && steps_in_window_ >= interval && unbalanced_.empty());
  if (!due || reports_due_ > 0) return false;
  steps_in_sample_ = 0;
  reports_due_ = layout_.world_size();
  return true;
}

void ExpertBalancer::on_loads(RankId rank, const ExpertLoads& loads) {
  const Range layers = layout_.stage_layers[layout_.place_of(rank).stage];
  const int64_t cols = experts_ + layout_.stage_width();
  if (reports_due_ == 0 ||
      (!loads.counts.empty() && std::ssize(loads.counts) != layers.size() * cols)) {
    fail(ErrorKind::kPeer, "it reported {} expert loads out of turn", loads.counts.size());
  }
  std::vector<uint32_t>& last = last_counts_[rank.value];
  last.resize(loads.counts.size());
  for (int64_t i = 0; i < std::ssize(last); ++i) {
    const uint32_t rise = loads.counts[i] - std::exchange(last[i], loads.counts[i]);
    const int64_t layer = layers.begin + i / cols;
    const int64_t col = i % cols;
    (col < experts_ ? tokens_[layer][col] : rank_tokens_[layer][col - experts_]) += rise;
  }
  if (--reports_due_ == 0) end_sample();
}

void ExpertBalancer::end_sample() {
  // Each layer takes as long as its busiest rank.
  double busiest = 0;
  double even = 0;
  const int width = layout_.stage_width();
  for (int stage = 0; stage < layout_.stages(); ++stage) {
    const std::span loads = std::span(status_.rank_loads).subspan(size_t{1} * stage * width, width);
    std::ranges::fill(loads, 0);
    const Range layers = layout_.stage_layers[stage];
    for (std::vector<int64_t>& tokens :
         std::span(rank_tokens_).subspan(layers.begin, layers.size())) {
      busiest += static_cast<double>(std::ranges::max(tokens));
      for (int rank = 0; rank < width; ++rank)
        loads[rank] += static_cast<double>(std::exchange(tokens[rank], 0));
    }
    const double mean = std::accumulate(loads.begin(), loads.end(), 0.0) / width;
    even += mean;
    for (double& load : loads) load = mean > 0 ? load / mean : 0;
  }
  status_.imbalance = even > 0 ? busiest / even : 0;

  const int32_t interval = layout_.balancing.interval;
  if (interval == 0 || steps_in_window_ < interval || !unbalanced_.empty()) return;
  steps_in_window_ = 0;
  window_ = tokens_;
  for (int32_t layer = 0; layer < std::ssize(tokens_); ++layer) {
    if (std::ranges::max(tokens_[layer]) > 0) unbalanced_.emplace_back(layer, 0);
    std::ranges::fill(tokens_[layer], 0);
  }
}

std::optional<ExpertMove> ExpertBalancer::next_move(bool idle) {
  while (!unbalanced_.empty() && (idle || allowance_ > 0)) {
    allowance_ = std::max(0, allowance_ - 1);
    const auto [layer, moves] = unbalanced_.front();
    unbalanced_.pop_front();
    std::vector<ExpertCopy> copies =
        improve_placement(placement_[layer], window_[layer], stage_ranks(layout_));
    if (copies.empty()) continue;
    // A layer's first move gains most, so the others get theirs before its next.
    if (moves + 1 < kMostImprovements) unbalanced_.emplace_back(layer, moves + 1);
    status_.moved_experts += std::ssize(copies);
    return ExpertMove{layer, std::move(copies), placement_[layer]};
  }
  return {};
}

}  // namespace lockstep
