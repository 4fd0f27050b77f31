#include "planner/plan.h"

#include <unistd.h>

#include <algorithm>

#include "base/file.h"
#include "base/json.h"
#include "base/list.h"
#include "base/units.h"
#include "config/resolve.h"
#include "fleet/placement.h"
#include "model/hub.h"
#include "plan/page_pools.h"
#include "planner/assessment.h"
#include "program/listing.h"

namespace lockstep {
namespace {

std::string span_of(Range range) {
  return range.empty() ? "-" : fmt::format("{}-{}", range.begin, range.end - 1);
}

// How many such cells stand behind the one port.
int copies_of(const Invocation& invocation) {
  const Settings& settings = invocation.settings;
  return invocation.role.empty() ? resolve_replicas(settings) : settings.instances.count;
}

std::string flags_text(const LaunchEstimate& cell) {
  std::string text = "\nFlags\n";
  for (const Argument& argument : cell.arguments) {
    std::string value = shown_value(argument);
    if (value.size() > 30) value = value.substr(0, 27) + "...";
    text += fmt::format("  {:<11} {} {}{}{}\n", name_of(argument.status), argument.name, value,
                        argument.note.empty() ? "" : "  # ", argument.note);
  }
  return text;
}

std::string ranks_text(const LaunchEstimate& cell) {
  const Layout& layout = *cell.layout;
  constexpr std::string_view kRow =
      "{:>6}{:>6}{:>6}{:>6}{:>8}{:>9}{:>11}{:>12}{:>11}{:>11}{:>11}{:>11}{:>14}{:>15}\n";
  std::string text = "\n" + fmt::format(kRow, "rank", "node", "stage", "lane", "layers", "experts",
                                        "weights", "activations", "scratch", "other", "KV cache",
                                        "in all", "moves/decode", "moves/prefill");
  for (RankId id{0}; id.value < std::ssize(cell.ranks); ++id.value) {
    const RankEstimate& rank = cell.ranks[id.value];
    const Place place = layout.place_of(id);
    const MemoryAccount& memory = rank.memory;
    const int64_t other = memory.total() - memory.weights - memory.activations - memory.scratch;
    text += fmt::format(kRow, id.value, layout.node_of(id), place.stage, place.lane,
                        span_of(layout.stage_layers[place.stage]), span_of(rank.experts),
                        format_bytes(memory.weights), format_bytes(memory.activations),
                        format_bytes(memory.scratch), format_bytes(other),
                        format_bytes(rank.cache_bytes), format_bytes(rank.total_bytes()),
                        format_bytes(rank.decode_exchange_bytes),
                        format_bytes(rank.prefill_exchange_bytes));
  }
  return text;
}

std::string steps_of(const PassSpec& pass) {
  if (pass.moves_experts) return "that move experts";
  if (pass.overlap_tokens == 0) return fmt::format("of up to {} tokens a lane", pass.max_tokens);
  return fmt::format("that decode {} to {} tokens a lane", pass.overlap_tokens, pass.max_tokens);
}

// The ranks of a stage differ only in their shards, so its first stands for all.
std::string programs_text(const LaunchEstimate& cell) {
  const Layout& layout = *cell.layout;
  const std::vector<PassSpec> passes = layout.passes();
  std::string text;
  for (int stage = 0; stage < layout.stages() && !cell.programs.empty(); ++stage) {
    const Program& program = cell.programs.at(layout.rank_at({.stage = stage}).value);
    for (int32_t pass = 0; pass < program.passes(); ++pass) {
      const std::string steps = steps_of(passes[pass]);
      text += fmt::format("\nRank {} runs, in steps {}:\n{}", program.rank.value, steps,
                          list_pass(layout, program, pass));
    }
  }
  return text;
}

Json json_of_passes(const Layout& layout, const Program& program) {
  Json passes = Json::array();
  for (const PassSpec& spec : layout.passes()) {
    const auto pass = static_cast<int32_t>(passes.size());
    passes.push_back({{"max_tokens", spec.max_tokens},
                      {"exchange", name_of(spec.exchange)},
                      {"ops", list_pass(layout, program, pass)}});
  }
  return passes;
}

std::string windows_text(const LaunchEstimate& cell) {
  if (cell.pools.windows == 0) return "";
  const RankEstimate& rank = cell.ranks.front();
  std::vector<std::string> page_sizes;
  for (const WindowGroup& group : cell.layout->limits.windows) {
    page_sizes.push_back(std::to_string(group.page_size));
  }
  return fmt::format(
      "On rank 0 a token takes {} bytes of that cache, which also has {} windows of {} (pages of "
      "{}): for up to {} running requests, and for cached prefixes.\n",
      rank.cache_bytes_per_token, cell.pools.windows, format_bytes(rank.cache_bytes_per_window),
      join(page_sizes, " and "), most_running(cell.layout->limits, cell.pools));
}

std::string losses_text(const LaunchEstimate& cell) {
  if (cell.layout->nodes == 1 || !cell.problems.empty()) return "";
  if (cell.smaller.empty()) {
    return fmt::format("It needs all its nodes: {}.\n", cell.obstacle_to_shrinking.empty()
                                                            ? "the model fits on no fewer"
                                                            : cell.obstacle_to_shrinking);
  }
  std::string text =
      fmt::format("It serves on after losing up to {} node(s) other than node 0, as:\n",
                  cell.layout->nodes - cell.smaller.back().layout.nodes);
  for (const CellShape& shape : cell.smaller) {
    text += fmt::format("  {}, with a KV cache of {} tokens a lane\n", describe(shape.layout),
                        shape.cache_tokens);
  }
  return text;
}

Json json_of_smaller(const LaunchEstimate& cell) {
  Json shapes = Json::array();
  for (const CellShape& shape : cell.smaller) {
    shapes.push_back({{"nodes", shape.layout.nodes},
                      {"stages", shape.layout.stages()},
                      {"lanes", shape.layout.lanes},
                      {"lane_width", shape.layout.lane_width},
                      {"kv_tokens", shape.cache_tokens}});
  }
  return shapes;
}

std::string text_of(const LaunchEstimate& cell) {
  const Invocation& invocation = *cell.invocation;
  std::string text =
      invocation.role.empty() ? "" : fmt::format("== The {} cell ==\n", invocation.role);
  if (cell.layout) {
    if (const int copies = copies_of(invocation); copies != 1) {
      text += fmt::format("{} replicas behind one port, each of ", copies);
    }
    text += fmt::format("{} ({}, {})\n", describe(*cell.layout), cell.device_name,
                        format_bytes(cell.device_bytes));
  }
  text += flags_text(cell);
  if (cell.layout) {
    const Limits& limits = cell.layout->limits;
    text += programs_text(cell) + ranks_text(cell);
    text += fmt::format(
        "\nEach lane: {} running requests, {} prompt tokens a step, a context of {}, and a KV "
        "cache "
        "of {} tokens ({}, pages of {}). {} steps in flight; {} graphs.\n",
        limits.max_running, limits.max_prompt_tokens, limits.context_length, cell.cache_tokens,
        name_of(cell.layout->cache_dtype), limits.page_size, limits.steps_in_flight,
        cell.layout->graphs().size());
    text += windows_text(cell);
    if (!cell.path_notes.empty()) text += fmt::format("Paths: {}.\n", join(cell.path_notes, "; "));
    text += losses_text(cell);
  }
  if (cell.verified) text += fmt::format("Verifier: {}\n", *cell.verified ? "passed" : "failed");
  for (const std::string& problem : cell.problems)
    text += fmt::format("\nIt would not start: {}\n", problem);
  if (!cell.alternatives.empty()) {
    text +=
        fmt::format("\nThe nearest layouts that work:\n  {}\n", join(cell.alternatives, "\n  "));
  }
  return text;
}

Json json_of_ranks(const LaunchEstimate& cell) {
  Json ranks = Json::array();
  for (RankId id{0}; id.value < std::ssize(cell.ranks); ++id.value) {
    const Layout& layout = *cell.layout;
    const RankEstimate& rank = cell.ranks[id.value];
    const Place place = layout.place_of(id);
    const Range layers = layout.stage_layers[place.stage];
    ranks.push_back({{"rank", id.value},
                     {"node", layout.node_of(id)},
                     {"stage", place.stage},
                     {"lane", place.lane},
                     {"layers", {layers.begin, layers.end}},
                     {"experts", {rank.experts.begin, rank.experts.end}},
                     {"weight_bytes", rank.memory.weights},
                     {"activation_bytes", rank.memory.activations},
                     {"inbox_bytes", rank.memory.peer_memory},
                     {"scratch_bytes", rank.memory.scratch},
                     {"nccl_bytes", rank.memory.nccl},
                     {"graph_bytes", rank.memory.graphs},
                     {"kv_bytes", rank.cache_bytes},
                     {"total_bytes", rank.total_bytes()},
                     {"kv_bytes_per_token", rank.cache_bytes_per_token},
                     {"kv_bytes_per_window", rank.cache_bytes_per_window},
                     {"decode_exchange_bytes", rank.decode_exchange_bytes},
                     {"prefill_exchange_bytes", rank.prefill_exchange_bytes},
                     {"passes", json_of_passes(layout, cell.programs[id.value])}});
  }
  return ranks;
}

Json json_of(const LaunchEstimate& cell) {
  const Invocation& invocation = *cell.invocation;
  Json json = {{"role", invocation.role.empty() ? "serve" : invocation.role},
               {"ok", cell.problems.empty()},
               {"problems", cell.problems},
               {"alternatives", cell.alternatives},
               {"verified", cell.verified ? Json(*cell.verified) : Json()},
               {"flags", Json::array()}};
  for (const Argument& argument : cell.arguments) {
    json["flags"].push_back({{"name", argument.name},
                             {"value", shown_value(argument)},
                             {"fate", name_of(argument.status)},
                             {"note", argument.note}});
  }
  if (!cell.layout) return json;
  const Layout& layout = *cell.layout;
  json["replicas"] = copies_of(invocation);
  json["device"] = {{"name", cell.device_name}, {"bytes", cell.device_bytes}};
  json["layout"] = {
      {"world_size", layout.world_size()},
      {"nodes", layout.nodes},
      {"stages", layout.stages()},
      {"lanes", layout.lanes},
      {"lane_width", layout.lane_width},
      {"expert_sets", layout.expert_sets},
      {"exchange", layout.exchange == ExchangeForm::kCounted ? "all_to_all" : "gather"},
      {"rail_nodes", layout.rail_nodes},
      {"physical_experts", layout.balancing.physical_experts},
      {"rebalance_interval", layout.balancing.interval},
      {"overlap_tokens", layout.overlap_tokens},
      {"speculation_depth", layout.speculation.depth},
      {"graph_buckets", layout.graph_buckets}};
  const auto in_fp8 = [](const Op& op) {
    const auto* dispatch = std::get_if<op::Dispatch>(&op.body);
    const auto* packets = std::get_if<op::WritePackets>(&op.body);
    return (dispatch != nullptr && dispatch->fp8) || (packets != nullptr && packets->fp8);
  };
  const bool fp8 = !cell.programs.empty() && std::ranges::any_of(cell.programs.back().ops, in_fp8);
  json["peer_paths"] = {{"all_reduce", layout.peer_paths.all_reduce_tokens > 0},
                        {"exchange_rows", layout.peer_paths.exchange_tokens / layout.lane_width},
                        {"fp8_dispatch", fp8},
                        {"notes", cell.path_notes}};
  json["lane_limits"] = {{"running_requests", layout.limits.max_running},
                         {"prompt_tokens_per_step", layout.limits.max_prompt_tokens},
                         {"context_length", layout.limits.context_length},
                         {"kv_tokens", cell.cache_tokens},
                         {"kv_windows", cell.pools.windows},
                         {"page_size", layout.limits.page_size},
                         {"steps_in_flight", layout.limits.steps_in_flight}};
  json["ranks"] = json_of_ranks(cell);
  json["smaller_layouts"] = json_of_smaller(cell);
  return json;
}

// What keeps prefill and decode cells from working together, though each may start.
std::optional<std::string> find_mismatch(std::span<const Invocation> invocations,
                                         const std::optional<Layout>& first,
                                         const std::optional<Layout>& last) {
  try {
    list_cells(invocations);
  } catch (const Error& error) {
    return error.what();
  }
  if (!first || !last || first->cache_dtype == last->cache_dtype) return {};
  return fmt::format(
      "the KV cache is {} in context_servers and {} in generation_servers: make them the same",
      name_of(first->cache_dtype), name_of(last->cache_dtype));
}

}  // namespace

int plan(std::span<const Invocation> invocations) {
  std::vector<std::string> texts;
  Json cells = Json::array();
  bool ok = true;
  std::optional<Layout> first;
  for (const Invocation& invocation : invocations) {
    const ModelSettings& flags = invocation.settings.model;
    const std::string folder =
        resolve_model(flags.path, flags.revision, {.weights = false, .tokenizer = false});
    ModelSource source = read_model_source(folder, flags.override_args);
    source.quantization_flag = flags.quantization;
    LaunchEstimate cell = assess(invocation, Model(source));
    if (&invocation == &invocations.front()) first = cell.layout;
    if (&invocation == &invocations.back() && !invocation.role.empty()) {
      if (auto mismatch = find_mismatch(invocations, first, cell.layout)) {
        cell.problems.push_back(std::move(*mismatch));
      }
    }
    texts.push_back(text_of(cell));
    cells.push_back(json_of(cell));
    ok = ok && cell.problems.empty();
  }
  const bool as_json = invocations.front().settings.json;
  write_all(STDOUT_FILENO,
            as_json ? dump_json({{"ok", ok}, {"cells", cells}}) + "\n" : join(texts, "\n"),
            "standard output");
  return ok ? 0 : 1;
}

}  // namespace lockstep
