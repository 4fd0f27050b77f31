#include "config/balancing.h"

#include <algorithm>

#include "base/error.h"
#include "sched/expert_balancer.h"

namespace lockstep {
namespace {

constexpr int kMostPhysicalExperts = 1 << 14;
constexpr int kMostOnARank = 512;  // What the CUDA kernels take.

bool wants_table(const BalancingSettings& flags) {
  return flags.moves || flags.counts || flags.redundant_experts.value_or(0) > 0 ||
         flags.physical_experts || !flags.placement.empty() || !flags.tokens.empty();
}

int count_physical_experts(const BalancingSettings& flags, int logical, int ranks) {
  if (flags.physical_experts) return *flags.physical_experts;
  if (flags.redundant_experts) return logical + *flags.redundant_experts;
  if (!flags.placement.empty()) return static_cast<int>(flags.placement.begin()->second.size());
  // The ranks with one expert fewer have the room anyway.
  return static_cast<int>(round_up(logical, ranks));
}

LayerPlacement checked_placement(const BalancingSettings& flags, int64_t layer, int logical,
                                 int physical) {
  const std::vector<int64_t>& given = flags.placement.at(layer);
  if (std::ssize(given) != physical) {
    fail_input("{} places {} experts in layer {}, but there are {} with the redundant ones",
               flags.origin, given.size(), layer, physical);
  }
  std::vector<bool> placed(logical);
  for (const int64_t expert : given) {
    if (expert >= logical) {
      fail_input("{} names expert {} in layer {}, but the model's run from 0 to {}", flags.origin,
                 expert, layer, logical - 1);
    }
    placed[expert] = true;
  }
  if (const auto missing = std::find(placed.begin(), placed.end(), false);
      missing != placed.end()) {
    fail_input("{} gives expert {} of layer {} no place", flags.origin, missing - placed.begin(),
               layer);
  }
  return {given.begin(), given.end()};
}

}  // namespace

Balancing resolve_balancing(const Settings& settings, const ModelFacts& model,
                            const Layout& layout) {
  const BalancingSettings& flags = settings.layout.balancing;
  const int ranks = layout.stage_width();
  if (!wants_table(flags) || ranks == 1 || layout.expert_sets != ranks) return {};
  const int physical = count_physical_experts(flags, model.experts, ranks);
  const int most = std::max(model.experts, std::min(kMostPhysicalExperts, ranks * kMostOnARank));
  if (physical < model.experts || physical > most) {
    fail_input(
        "a layer cannot have {} experts with the redundant ones: the model needs {}, and the most "
        "is {}",
        physical, model.experts, most);
  }
  if (layout.deterministic() && (flags.moves || std::max(physical, ranks) > model.experts)) {
    fail_input(
        "deterministic inference needs each expert on one rank for good, since its rank decides "
        "the order of a sum: remove --enable-eplb and redundant experts, or give up determinism");
  }
  const int interval = flags.interval.value_or(settings.dialect == Dialect::kVllm ? 3000 : 1000);
  return {std::max(physical, ranks), flags.moves ? interval : 0, flags.layers_per_step};
}

ExpertPlacement resolve_placement(const BalancingSettings& flags, const ModelFacts& model,
                                  const Layout& layout) {
  if (!layout.balancing.has_table()) return {};
  const int physical = layout.balancing.physical_experts;
  ExpertPlacement placement(model.layers,
                            default_placement(model.experts, physical, layout.stage_width()));
  // Files also list the layers for multi-token prediction, which come last.
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    if (flags.placement.contains(layer))
      placement[layer] = checked_placement(flags, layer, model.experts, physical);
    const auto tokens = flags.tokens.find(layer);
    if (tokens == flags.tokens.end()) continue;
    if (std::ssize(tokens->second) != model.experts) {
      fail_input("{} counts {} experts in layer {}, but the model has {}", flags.origin,
                 tokens->second.size(), layer, model.experts);
    }
    for (int i = 0; i < kMostImprovements; ++i) {
      if (improve_placement(placement[layer], tokens->second, stage_ranks(layout)).empty()) break;
    }
  }
  return placement;
}

std::optional<std::string> describe_balancing(const BalancingSettings& flags,
                                              const Layout& layout) {
  if (!wants_table(flags)) return {};
  const Balancing& balancing = layout.balancing;
  if (!balancing.has_table()) {
    return "experts are not balanced, which takes several ranks with whole experts on each";
  }
  return fmt::format(
      "a layer has {} experts with the redundant ones, and {}", balancing.physical_experts,
      balancing.interval > 0 ? fmt::format("they are rebalanced every {} steps", balancing.interval)
                             : "none moves");
}

}  // namespace lockstep
