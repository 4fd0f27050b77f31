#pragma once

#include <string_view>

#include "model/architecture.h"
#include "model/config.h"
#include "model/shard_builder.h"
#include "model/vocabulary.h"

// What families are made of. Each part has a reader, for the config keys that families share, and a
// builder. A builder's `in` and `out` are [tokens, hidden], whole on every rank of the lane.
namespace lockstep {

// The sizes that every family has. It leaves Architecture::build to the caller.
Architecture read_basics(const Config& config);
// A pre-norm residual stack, of which only attention and the experts remain to be read.
Architecture read_decoder(const Config& config);

// The buffers that a decoder's layers pass on, each [tokens, hidden].
struct ResidualStream {
  BufferId hidden;  // The last branch's output, not yet added to the residual.
  BufferId residual;
  BufferId normed;
};

// After op::Accept, with the model's final states in stream.normed.
void build_draft_layer(ShardBuilder& builder, Vocabulary& vocabulary, const ResidualStream& stream);

GqaSpec read_gqa(const Config& config, const ModelFacts& facts, int32_t default_head_dim);
MlaSpec read_mla(const Config& config);
void build_attention(ShardBuilder& builder, BufferId in, BufferId out);
// The positions that an earlier layer has selected for this rank's attention in `layer`, if any.
BufferId selection_entering(ShardBuilder& builder, int64_t layer);

// Gives every layer experts, whose width is under the given key.
void read_experts(const Config& config, std::string_view width_key, Architecture& model);
void build_mlp(ShardBuilder& builder, BufferId in, BufferId out);
// With `given` experts, [tokens, top_k], the router only weighs those.
void build_moe(ShardBuilder& builder, BufferId in, BufferId out, BufferId given = {});
// Outside any layer: returns the experts that this layer's table gives each token.
BufferId look_up_experts(ShardBuilder& builder, int64_t layer);

// A layer whose experts are whole, and get only the tokens that chose them.
struct RoutedMoe {
  op::RoutedRows tokens;          // The lane's.
  std::optional<op::Any> shared;  // Writes this rank's term of the shared expert to `out`.
  op::MlpWeights routed;
  Range held;  // Of the stage's `expert_count` physical experts.
  int32_t expert_count = 0;
  BufferId out;
};

// Adds this rank's share of the routed experts' results to moe.out.
void build_routed_exchange(ShardBuilder& builder, const RoutedMoe& moe);

// For a layout with a placement table. Ranks that route the same rows must give the same
// `first_turn`, and one of them counts the loads.
void map_experts(ShardBuilder& builder, BufferId chosen, int32_t first_turn, bool counts_loads);
// After all layers.
void build_move_pass(ShardBuilder& builder);

}  // namespace lockstep
