// The three engines' flags for expert balancing and overlap, and their files of initial placements.
#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "cli/config_file.h"
#include "cli/options/reasons.h"
#include "cli/options/tables.h"

namespace lockstep::options {
namespace {

std::vector<int64_t> whole_numbers(const Json& list, const std::string& what) {
  const auto is_count = [](const Json& item) {
    return item.is_number() && item >= 0 && item <= 1e15 && item == item.get<int64_t>();
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_count)) {
    fail_input("{} must be a list of whole numbers from 0 up", what);
  }
  return list.get<std::vector<int64_t>>();
}

// Adds lists of numbers, one for each layer, to those of `layers`.
void add_layers(const Json& lists, const std::string& what,
                std::map<int64_t, std::vector<int64_t>>& layers) {
  if (!lists.is_array() || lists.empty()) fail_input("{} must have a list for each layer", what);
  for (int64_t layer = 0; layer < std::ssize(lists); ++layer) {
    const std::vector<int64_t> numbers =
        whole_numbers(lists[layer], fmt::format("layer {} of {}", layer, what));
    std::vector<int64_t>& sums = layers.try_emplace(layer, numbers.size()).first->second;
    if (sums.size() != numbers.size()) fail_input("the steps of {} differ in size", what);
    std::ranges::transform(sums, numbers, sums.begin(), std::plus());
  }
}

void read_initial_placement(Settings& s, Argument& a) {
  const std::string text = a.text();
  if (text == "trivial") return;
  if (text.ends_with(".pt")) {
    return a.report(FlagStatus::kNoEffect,
                    "lockstep reads no PyTorch file, so experts begin in their default places; "
                    "save its lists as JSON");
  }
  BalancingSettings& flags = s.layout.balancing;
  const bool is_inline = text.starts_with('{');
  flags.origin = is_inline ? a.name : fmt::format("{} {}", a.name, text);
  if (!is_inline && !file_exists(text)) fail_input("{}: there is no such file", flags.origin);
  const Json file = is_inline ? parse_json(text, a.name) : read_json_file(text);
  flags.placement.clear();
  flags.tokens.clear();
  if (file.contains("physical_to_logical_map")) {
    return add_layers(file["physical_to_logical_map"], flags.origin, flags.placement);
  }
  if (!file.contains("logical_count")) {
    fail_input("{} has neither physical_to_logical_map nor logical_count", flags.origin);
  }
  const Json& counts = file["logical_count"];
  if (!counts.contains("/0/0/0"_json_pointer))
    return add_layers(counts, flags.origin, flags.tokens);
  for (const Json& step : counts) add_layers(step, flags.origin, flags.tokens);
}

void read_trtllm_balancer(Settings& s, Argument& a) {
  constexpr std::string_view kAssignments = "initial_global_assignments.";
  const std::string text = a.text();
  const bool is_inline = text.starts_with('{');
  BalancingSettings& flags = s.layout.balancing;
  flags.origin = is_inline ? a.name : text;
  for (const ConfigEntry& entry :
       is_inline ? read_nested_value("", text, a.name) : read_config_file(text)) {
    if (entry.words.empty()) continue;
    const Argument value{.name = entry.origin + entry.key, .words = entry.words};
    if (entry.key == "num_slots") {
      flags.physical_experts = value.count();
    } else if (entry.key == "layer_updates_per_iter") {
      flags.moves = value.count(0) > 0;
      flags.layers_per_step = value.count(0);
    } else if (entry.key.starts_with(kAssignments)) {
      const Argument layer{.name = entry.origin + "the layer",
                           .words = {entry.key.substr(kAssignments.size())}};
      flags.placement[layer.count(0)] =
          whole_numbers(parse_json(entry.json, value.name), value.name);
    } else {
      fail_input(
          "{} is no key of a load balancer: those are num_slots, layer_updates_per_iter and "
          "initial_global_assignments",
          value.name);
    }
  }
}

void read_moves(Settings& s, Argument& a) {
  s.layout.balancing.moves = a.on();
}

void read_redundant(Settings& s, Argument& a) {
  s.layout.balancing.redundant_experts = a.count(0);
}

void read_interval(Settings& s, Argument& a) {
  s.layout.balancing.interval = a.count();
}

void read_counts(Settings& s, Argument& a) {
  s.layout.balancing.counts = a.on();
}

void read_overlap(Settings& s, Argument& a) {
  s.layout.micro_batches = a.on();
}

constexpr std::string_view kOverlaps = "Runs large decode steps as two micro-batches, across nodes";
constexpr std::string_view kMoves = "Moves experts between ranks, to even out their loads";
constexpr std::string_view kRedundant =
    "Spare experts in each layer, which become copies of busy ones";

}  // namespace

OptionGroup balancing_options(Dialect dialect) {
  OptionGroup group{"Expert balancing and overlap", true};
  if (dialect == Dialect::kSglang) {
    group.options = {
        {"--enable-eplb", "", kMoves, read_moves},
        {"--ep-num-redundant-experts", "N", kRedundant, read_redundant},
        {"--eplb-rebalance-num-iterations", "N", "Steps between rebalancings (default 1000)",
         read_interval},
        {"--eplb-rebalance-layers-per-chunk", "N",
         "Layers that may change between two steps (default 4)",
         [](Settings& s, Argument& a) { s.layout.balancing.layers_per_step = a.count(); }},
        {"--init-expert-location", "JSON",
         "trivial, or a placement or counts: a JSON file, or its text", read_initial_placement},
        {"--enable-expert-distribution-metrics", "",
         "Counts each rank's load, even if no expert moves", read_counts},
        {"--enable-two-batch-overlap", "", kOverlaps, read_overlap}};
  } else if (dialect == Dialect::kVllm) {
    group.options = {
        {"--enable-eplb", "", kMoves, read_moves},
        {"--eplb-config.num-redundant-experts --num-redundant-experts", "N", kRedundant,
         read_redundant},
        {"--eplb-config.step-interval --eplb-step-interval", "N",
         "Steps between rebalancings (default 3000)", read_interval},
        no_effect("--eplb-config.initial-placement", "FILE",
                  "lockstep reads no NumPy file, so experts begin in their default places"),
        keyed(no_effect("--eplb-config", "JSON", kOwnBalancer)),
        {"--enable-dbo", "", kOverlaps, read_overlap},
        {"--dbo-decode-token-threshold", "N",
         "The fewest tokens of a lane for that; on GPUs at least 128",
         [](Settings& s, Argument& a) { s.layout.least_overlap_tokens = a.count(0); }}};
  } else {
    group.options = {
        {"--moe-config.load-balancer --moe-load-balancer", "JSON",
         "num_slots, layer_updates_per_iter and initial_global_assignments, or a YAML file of them",
         read_trtllm_balancer}};
  }
  return group;
}

}  // namespace lockstep::options
