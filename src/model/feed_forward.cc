#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "model/layers.h"

namespace lockstep {
namespace {

constexpr int64_t kWidthUnit = 8;  // See op::MlpWeights.

// The names of MLPs within a layer. The first expert's format stands for that of all.
constexpr const char* kDenseMlp = "mlp";
constexpr const char* kSharedExperts = "mlp.shared_experts";
constexpr const char* kFirstExpert = "mlp.experts.0";

// The part of an MLP's inner width that a rank holds.
struct InnerShare {
  std::string mlp;
  int64_t total = 0;
  Range held;
  int64_t padded = 0;
};

// A quantised MLP is cut between its blocks of scales, so that its weights are the same in every
// layout.
int64_t cutting_unit(const ShardBuilder& builder, const std::string& mlp) {
  const Quantization quantization = builder.layout.quantization;
  if (quantization != Quantization::kNone) return group_cols(quantization);
  const WeightFormat format = builder.stored_format(mlp + ".down_proj.weight");
  return std::max(format.block_cols, format.is_four_bit() ? kFourBitColumnUnit : 1);
}

InnerShare share_width(const ShardBuilder& builder, const std::string& mlp, int64_t width,
                       int64_t ranks, int64_t index) {
  const int64_t unit = cutting_unit(builder, mlp);
  const Range held = split(width, ranks, index, unit);
  return {mlp, width, held, round_up(held.size(), std::max(unit, kWidthUnit))};
}

op::MlpWeights mlp_buffers(ShardBuilder& builder, const std::string& name, const InnerShare& inner,
                           int64_t count) {
  const int64_t hidden = builder.model.facts.hidden;
  return {builder.projection(name + ".gate_up", count * 2 * inner.padded, hidden,
                             {inner.mlp + ".gate_proj.weight", inner.mlp + ".up_proj.weight"}),
          builder.projection(name + ".down", count * hidden, inner.padded,
                             {inner.mlp + ".down_proj.weight"}),
          builder.model.moe.limit};
}

// Gate, up and down of the MLP called `name`, bound for the start of `weights`.
std::array<WeightSlice, 3> mlp_slices(const ShardBuilder& builder, const std::string& name,
                                      const InnerShare& inner, op::MlpWeights weights) {
  const int64_t hidden = builder.model.facts.hidden;
  const std::string prefix = builder.tensor_name(name);
  return {matrix_slice(prefix + ".gate_proj.weight", {inner.total, hidden}, inner.held, {0, hidden},
                       weights.gate_up, 0),
          matrix_slice(prefix + ".up_proj.weight", {inner.total, hidden}, inner.held, {0, hidden},
                       weights.gate_up, inner.padded),
          matrix_slice(prefix + ".down_proj.weight", {hidden, inner.total}, {0, hidden}, inner.held,
                       weights.down, 0, kDummyBranchGain)};
}

// Absent if the share is empty.
op::MlpWeights mlp_weights(ShardBuilder& builder, const InnerShare& inner) {
  if (inner.held.empty()) return {};
  const op::MlpWeights weights = mlp_buffers(builder, inner.mlp, inner, 1);
  for (WeightSlice& slice : mlp_slices(builder, inner.mlp, inner, weights)) {
    builder.weights().plain.push_back(std::move(slice));
  }
  return weights;
}

// Points a slice at the rows from `offset` on within each expert's part of a stacked tensor.
void stack_experts(ExpertSlices& slices, std::string tensor, int64_t experts, int64_t rows_each,
                   int64_t offset) {
  WeightSlice& first = slices.first;
  first.tensor = std::move(tensor);
  first.shape = {experts, rows_each, first.shape.back()};
  first.rows = {first.rows.begin + offset, first.rows.end + offset};
  slices.tensor_stride = rows_each;
}

int32_t physical_experts(const ShardBuilder& builder) {
  return std::max(builder.model.facts.experts, builder.layout.balancing.physical_experts);
}

std::vector<int32_t> logical_experts(const ShardBuilder& builder, Range physical) {
  std::vector<int32_t> experts(physical.size());
  std::iota(experts.begin(), experts.end(), physical.begin);
  if (!builder.layout.balancing.has_table()) return experts;
  const LayerPlacement placement = builder.placement_of(builder.layer());
  for (int32_t& expert : experts) expert = placement.at(expert);
  return experts;
}

op::MlpWeights expert_weights(ShardBuilder& builder, Range physical, const InnerShare& inner) {
  const std::vector<int32_t> experts = logical_experts(builder, physical);
  const ModelFacts& facts = builder.model.facts;
  const MoeSpec& moe = builder.model.moe;
  const op::MlpWeights weights = mlp_buffers(builder, "experts", inner, physical.size());
  std::array<WeightSlice, 3> first = mlp_slices(builder, "mlp.experts.{}", inner, weights);
  ExpertSlices gate{std::move(first[0]), experts, 0, 2 * inner.padded};
  ExpertSlices up{std::move(first[1]), experts, 0, 2 * inner.padded};
  ExpertSlices down{std::move(first[2]), experts, 0, facts.hidden};
  if (!moe.stacked_gate_up.empty()) {
    const std::string gate_up = builder.tensor_name(moe.stacked_gate_up);
    stack_experts(gate, gate_up, facts.experts, 2 * inner.total, 0);
    stack_experts(up, gate_up, facts.experts, 2 * inner.total, inner.total);
    stack_experts(down, builder.tensor_name(moe.stacked_down), facts.experts, facts.hidden, 0);
  }
  for (ExpertSlices* slices : {&gate, &up, &down}) {
    builder.weights().of_experts.push_back(std::move(*slices));
  }
  return weights;
}

op::Any mlp_or_zero(BufferId in, op::MlpWeights weights, BufferId out) {
  if (!weights.gate_up.valid()) return op::Zero{out};
  return op::Mlp{in, weights, out};
}

op::Route route(ShardBuilder& builder, Rows rows, BufferId in, BufferId given) {
  const ModelFacts& facts = builder.model.facts;
  const MoeSpec& moe = builder.model.moe;
  op::Route routing = moe.routing;
  routing.in = in;
  routing.weight = builder.router(moe.router, facts.experts);
  routing.given = given;
  if (!moe.router_bias.empty() && !given.valid()) {
    routing.bias = builder.bias(moe.router_bias, facts.experts);
  }
  routing.experts = builder.activation("moe.chosen", rows, facts.experts_per_token, DType::kI32);
  routing.weights = builder.activation("moe.weights", rows, facts.experts_per_token, DType::kF32);
  if (BufferId* reported = builder.chosen_experts()) {
    op::Route kept = routing;
    kept.experts = *reported = builder.activation(fmt::format("moe.chosen.{}", builder.layer()),
                                                  rows, facts.experts_per_token, DType::kI32);
    // A placement table overwrites the choices, so they are made twice.
    if (builder.layout.balancing.has_table()) {
      builder.add("moe.report", kept);
    } else {
      routing = kept;
    }
  }
  builder.add("moe.route", routing);
  return routing;
}

// There are at least as many sets as the layout asks for. Two things make more:
// - A set of GPUs ends at its node. Otherwise every node would read every expert's down_proj whole,
//   since its rows are too short for storage to skip the other nodes' columns.
// - A set with more ranks than an expert has blocks would leave some of them idle. So it is halved
//   while each half can still give every block a rank.
int count_expert_sets(const ShardBuilder& builder) {
  const Layout& layout = builder.layout;
  const int64_t blocks = ceil_div(builder.model.moe.width, cutting_unit(builder, kFirstExpert));
  const auto node_width = static_cast<int>(layout.ranks_of_node(0).size());
  int set_width = layout.stage_width() / layout.expert_sets;
  if (layout.device == Device::kCuda && set_width % node_width == 0) set_width = node_width;
  while (set_width % 2 == 0 && set_width / 2 >= blocks) set_width /= 2;
  return layout.stage_width() / set_width;
}

// This rank's term of the sum over its stage.
void run_experts(ShardBuilder& builder, Rows rows, BufferId in, BufferId out, BufferId given) {
  const Layout& layout = builder.layout;
  const MoeSpec& moe = builder.model.moe;
  const int index = builder.index_in_stage();
  const int sets = count_expert_sets(builder);
  const int set_width = layout.stage_width() / sets;
  const Range experts = split(physical_experts(builder), sets, index / set_width);
  const InnerShare inner =
      share_width(builder, kFirstExpert, moe.width, set_width, index % set_width);
  const op::MlpWeights shared = mlp_weights(
      builder, share_width(builder, kSharedExperts, moe.shared_width, layout.stage_width(), index));
  if (experts.empty() || inner.held.empty()) {
    if (builder.chosen_experts() != nullptr) route(builder, rows, in, given);
    builder.add("moe.shared", mlp_or_zero(in, shared, out));
    return;
  }
  const op::Route routing = route(builder, rows, in, given);
  if (layout.balancing.has_table()) map_experts(builder, routing.experts, 0, index == 0);
  builder.add("moe.experts", op::Experts{.in = in,
                                         .experts = routing.experts,
                                         .weights = routing.weights,
                                         .routed = expert_weights(builder, experts, inner),
                                         .shared = shared,
                                         .out = out,
                                         .first_expert = static_cast<int32_t>(experts.begin),
                                         .count = static_cast<int32_t>(experts.size())});
}

op::Exchange exchange_in(const ShardBuilder& builder, const PassSpec& pass) {
  const Layout& layout = builder.layout;
  return {pass.exchange, layout.stage_group(builder.place),
          static_cast<int32_t>(ceil_div(pass.max_tokens, layout.lane_width)),
          physical_experts(builder)};
}

// Every rank gets every token of the stage, and adds its term to the sum of each.
void exchange_gathered(ShardBuilder& builder, BufferId in, BufferId out, BufferId given) {
  const int64_t hidden = builder.model.facts.hidden;
  const BufferId stage_in = builder.activation("moe.in", Rows::kStageTokens, hidden);
  const BufferId stage_out = builder.activation("moe.out", Rows::kStageTokens, hidden);
  builder.for_each_pass([&](const PassSpec& pass) {
    builder.add("moe.dispatch", op::Dispatch{exchange_in(builder, pass), {in}, {stage_in}});
  });
  builder.finish();
  BufferId stage_given;
  if (given.valid()) {
    stage_given = builder.activation("moe.in.given", Rows::kStageTokens,
                                     builder.model.facts.experts_per_token, DType::kI32);
    builder.communicate(
        "moe.gather_given",
        {op::Pattern::kAllGather, builder.layout.stage_group(builder.place), given, stage_given});
  }
  run_experts(builder, Rows::kStageTokens, stage_in, stage_out, stage_given);
  builder.for_each_pass([&](const PassSpec& pass) {
    builder.add("moe.combine", op::Combine{exchange_in(builder, pass), stage_out, out});
  });
  builder.finish();
  builder.communicate(
      "moe.share", {op::Pattern::kAllGather, builder.layout.lane_group(builder.place), out, out});
}

void exchange_routed(ShardBuilder& builder, BufferId in, BufferId out, BufferId given) {
  const Layout& layout = builder.layout;
  const MoeSpec& spec = builder.model.moe;
  const Place place = builder.place;
  const op::Route routing = route(builder, Rows::kTokens, in, given);
  if (layout.balancing.has_table())
    map_experts(builder, routing.experts, place.lane, place.index == 0);
  const InnerShare shared =
      share_width(builder, kSharedExperts, spec.shared_width, layout.lane_width, place.index);
  RoutedMoe moe{
      .tokens = {in, routing.experts, routing.weights},
      .shared = mlp_or_zero(in, mlp_weights(builder, shared), out),
      .held = split(physical_experts(builder), layout.stage_width(), builder.index_in_stage()),
      .expert_count = physical_experts(builder),
      .out = out};
  if (!moe.held.empty()) {
    moe.routed =
        expert_weights(builder, moe.held, share_width(builder, kFirstExpert, spec.width, 1, 0));
  }
  if (!layout.deterministic() || layout.lane_width == 1) {
    build_routed_exchange(builder, moe);
    return builder.sum_over_lane("moe.reduce", out);
  }
  // Which rank adds a token's routed results depends on its row, so they join a finished sum.
  builder.add("moe.shared", *std::exchange(moe.shared, std::nullopt));
  builder.sum_over_lane("moe.reduce", out);
  build_routed_exchange(builder, moe);
  builder.communicate("moe.share", {op::Pattern::kAllGather, layout.lane_group(place), out, out});
}

}  // namespace

void read_experts(const Config& config, std::string_view width_key, Architecture& model) {
  const std::string_view count_key =
      config.spelling({"n_routed_experts", "num_experts", "num_local_experts"});
  ModelFacts& facts = model.facts;
  facts.experts = config.integer(count_key, kCount);
  facts.experts_per_token = config.integer("num_experts_per_tok", kCount);
  if (facts.experts_per_token > facts.experts) {
    config.refuse("num_experts_per_tok", fmt::format("{} is only {}", count_key, facts.experts));
  }
  model.moe.width = config.integer(width_key, kWidth);
  model.moe.in_layer.assign(facts.layers, true);
}

void build_mlp(ShardBuilder& builder, BufferId in, BufferId out) {
  const InnerShare inner = share_width(builder, kDenseMlp, builder.model.dense_width,
                                       builder.layout.lane_width, builder.place.index);
  builder.add("mlp", mlp_or_zero(in, mlp_weights(builder, inner), out));
  builder.sum_over_lane("mlp.reduce", out);
}

BufferId look_up_experts(ShardBuilder& builder, int64_t layer) {
  const std::string name = fmt::format("embed.experts.{}", layer);
  const BufferId table = builder.expert_ids(fmt::format("model.layers.{}.mlp.gate.tid2eid", layer));
  const BufferId given =
      builder.activation(name, Rows::kTokens, builder.model.facts.experts_per_token, DType::kI32);
  builder.add(name, op::Embed{table, builder.last_tokens(), given});
  return given;
}

void build_moe(ShardBuilder& builder, BufferId in, BufferId out, BufferId given) {
  const Layout& layout = builder.layout;
  if (layout.exchange == ExchangeForm::kCounted) return exchange_routed(builder, in, out, given);
  if (layout.lanes > 1) return exchange_gathered(builder, in, out, given);
  run_experts(builder, Rows::kTokens, in, out, given);
  builder.sum_over_lane("moe.combine", out);
}

}  // namespace lockstep
