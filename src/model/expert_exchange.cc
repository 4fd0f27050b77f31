// Each token goes only to the ranks that hold its experts. Across nodes it takes two hops, and so
// crosses the network once for each node that needs it; that node adds up its experts' results
// before it returns them. The shared expert stays in the lane, and runs while the tokens travel.
#include "model/layers.h"
#include "program/packet.h"

namespace lockstep {
namespace {

// The exchange of one layer in one pass.
class RoutedExchange {
 public:
  RoutedExchange(ShardBuilder& builder, const RoutedMoe& moe, const PassSpec& pass)
      : builder_(builder),
        layout_(builder.layout),
        facts_(builder.model.facts),
        moe_(moe),
        exchange_{pass.exchange, layout_.stage_group(builder.place),
                  static_cast<int32_t>(ceil_div(pass.max_tokens, layout_.lane_width)),
                  moe.expert_count} {
    if (facts_.dispatches_fp8(layout_.device)) fp8_ = facts_.fp8_experts;
  }

  void build() {
    layout_.rail_nodes > 1 ? between_nodes() : among_ranks(exchange_, moe_.tokens, moe_.out);
  }

 private:
  void between_nodes() {
    op::Exchange rail = exchange_;
    rail.group = layout_.rail_group(builder_.place);
    rail.hop = op::Hop::kRail;
    const int64_t words = Packet::of(builder_.program(), moe_.tokens, fp8_.has_value()).words();
    const BufferId places = integers("moe.rail.places", Rows::kTokens, layout_.rail_nodes);
    const BufferId counts = integers("moe.rail.counts", Rows::kOne, layout_.rail_nodes);
    const BufferId arrivals = integers("moe.rail.arrivals", Rows::kOne, layout_.rail_nodes);
    const BufferId sent = integers("moe.rail.sent", Rows::kRailSent, words);
    const BufferId received = integers("moe.rail.received", Rows::kRailReceived, words);
    builder_.add("moe.rail.clear", op::Zero{counts});  // An idle lane sends these as they are.
    builder_.add("moe.rail.pack",
                 op::WritePackets{moe_.tokens, places, counts, sent, moe_.expert_count,
                                  layout_.rails(), layout_.lane_width, builder_.place.index, fp8_});
    builder_.add("moe.dispatch", op::Dispatch{rail, {sent}, {received}, counts, arrivals});
    run_shared_expert();
    builder_.finish();

    const op::RoutedRows arrived = rows("moe.rail.rows", Rows::kRailReceived);
    builder_.add("moe.rail.read", op::ReadPackets{received, arrivals, arrived, fp8_.has_value()});
    const BufferId sums = builder_.activation("moe.rail.sums", Rows::kRailReceived, facts_.hidden);
    layout_.rails() > 1 ? within_node(arrived, sums) : run_held_experts(arrived, sums);

    const BufferId returned =
        builder_.activation("moe.rail.returned", Rows::kRailSent, facts_.hidden);
    builder_.add("moe.combine", op::Combine{rail, sums, returned, {}, {}, counts, arrivals});
    builder_.finish();
    builder_.add("moe.rail.unpack", op::Unpack{returned, places, moe_.out});
  }

  void within_node(const op::RoutedRows& arrived, BufferId sums) {
    const Range experts = experts_of_node(moe_.expert_count, layout_.rail_nodes, layout_.rails(),
                                          builder_.index_in_stage() / layout_.rails());
    builder_.add("moe.rail.clear_sums", op::Zero{sums});
    among_ranks({exchange_.form, layout_.node_group(builder_.place),
                 exchange_.capacity * layout_.rail_nodes, static_cast<int32_t>(experts.size()),
                 static_cast<int32_t>(experts.begin), op::Hop::kNode},
                arrived, sums);
  }

  void among_ranks(const op::Exchange& exchange, const op::RoutedRows& in, BufferId out) {
    if (exchange.form == ExchangeForm::kCounted) return counted(exchange, in, out);
    const op::RoutedRows received = rows("moe.in", Rows::kStageTokens);
    const BufferId results = builder_.activation("moe.out", Rows::kStageTokens, facts_.hidden);
    // The counted form, which larger steps take, does not round.
    round_trip({exchange, in, received, {}, {}, layout_.deterministic() ? std::nullopt : fp8_},
               {exchange, results, out, in.experts, received.experts});
  }

  void counted(const op::Exchange& exchange, const op::RoutedRows& in, BufferId out) {
    const bool direct = exchange.hop == op::Hop::kDirect;
    const op::RoutedRows sent = rows("moe.sent", Rows::kSent);
    const BufferId counts = integers("moe.counts", Rows::kFixed, layout_.rails());
    const BufferId arrivals = integers("moe.arrivals", Rows::kFixed, layout_.rails());
    const BufferId places =
        integers("moe.places", builder_.program()[in.values].rows, facts_.experts_per_token);
    builder_.add("moe.clear",
                 op::Zero{counts});  // A rank without rows skips Pack, and sends these.
    builder_.add("moe.pack", op::Pack{in.values, in.experts, in.weights, places, counts,
                                      sent.values, sent.experts, sent.weights,
                                      exchange.expert_count, direct ? layout_.lane_width : 1,
                                      direct ? builder_.place.index : 0, exchange.first_expert});
    round_trip({exchange, sent, rows("moe.received", Rows::kReceived), counts, arrivals},
               {exchange, builder_.activation("moe.results", Rows::kReceived, facts_.hidden),
                sent.values});
    builder_.add("moe.unpack", op::Unpack{sent.values, places, out});
  }

  void round_trip(const op::Dispatch& dispatch, const op::Combine& combine) {
    const bool direct = dispatch.exchange.hop == op::Hop::kDirect;
    builder_.add(direct ? "moe.dispatch" : "moe.node.dispatch", dispatch);
    if (direct) run_shared_expert();
    builder_.finish();
    run_held_experts(dispatch.out, combine.in);
    builder_.add(direct ? "moe.combine" : "moe.node.combine", combine);
    builder_.finish();
  }

  void run_shared_expert() {
    if (moe_.shared) builder_.add("moe.shared", *moe_.shared);
  }

  void run_held_experts(const op::RoutedRows& in, BufferId out) {
    const op::Experts experts{.in = in.values,
                              .experts = in.experts,
                              .weights = in.weights,
                              .routed = moe_.routed,
                              .out = out,
                              .first_expert = static_cast<int32_t>(moe_.held.begin),
                              .count = static_cast<int32_t>(moe_.held.size()),
                              .only_chosen_rows = true};
    builder_.add("moe.experts", moe_.held.empty() ? op::Any(op::Zero{out}) : experts);
  }

  BufferId integers(const std::string& name, Rows count, int64_t cols) {
    return builder_.activation(name, count, cols, DType::kI32);
  }

  op::RoutedRows rows(const std::string& name, Rows count) {
    return {builder_.activation(name, count, facts_.hidden),
            integers(name + ".chosen", count, facts_.experts_per_token),
            builder_.activation(name + ".weights", count, facts_.experts_per_token, DType::kF32)};
  }

  ShardBuilder& builder_;
  const Layout& layout_;
  const ModelFacts& facts_;
  const RoutedMoe& moe_;
  op::Exchange exchange_;  // As it would be in one hop.
  std::optional<ScaleFormat> fp8_;
};

}  // namespace

void build_routed_exchange(ShardBuilder& builder, const RoutedMoe& moe) {
  builder.for_each_pass([&](const PassSpec& pass) { RoutedExchange(builder, moe, pass).build(); });
}

}  // namespace lockstep
