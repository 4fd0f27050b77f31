#include "model/layers.h"
#include "model/rope.h"

namespace lockstep {
namespace {

// One rank's pass through its stage: a pre-norm residual stack between embedding and head.
class Decoder {
 public:
  explicit Decoder(ShardBuilder& builder)
      : builder_(builder),
        model_(builder.model),
        layout_(builder.layout),
        vocabulary_(builder),
        hidden_(builder.activation("hidden", Rows::kTokens, model_.facts.hidden)),
        residual_(builder.activation("residual", Rows::kTokens, model_.facts.hidden, DType::kF32)),
        normed_(builder.activation("normed", Rows::kTokens, model_.facts.hidden)) {}

  void build() {
    const Place place = builder_.place;
    if (layout_.speculation.on()) builder_.add("chains.place", op::PlaceChains{last_positions()});
    if (place.stage == 0) {
      vocabulary_.embed(hidden_);
    } else {
      transfer({place.stage - 1, place.lane, place.index});
    }
    const Range layers = layout_.stage_layers[place.stage];
    for (int64_t index = layers.begin; index < layers.end; ++index) layer(index);
    builder_.leave_layers();
    if (place.stage + 1 == layout_.stages()) {
      sample();
    } else {
      transfer(place);
    }
  }

 private:
  BufferId last_positions() {
    return builder_.state("last_positions", layout_.limits.max_running, 1);
  }

  void transfer(Place sender) {
    const std::string name = "stages." + std::to_string(sender.stage) + ".output";
    const GroupId link = layout_.link_to_next_stage(sender);
    builder_.communicate(name + ".hidden", {op::Pattern::kTransfer, link, hidden_, hidden_});
    builder_.communicate(name + ".residual", {op::Pattern::kTransfer, link, residual_, residual_});
    const BufferId selection = selection_entering(builder_, layout_.stage_layers[sender.stage].end);
    if (!selection.valid()) return;
    builder_.communicate(name + ".selection", {op::Pattern::kTransfer, link, selection, selection});
  }

  void add_norm(std::string_view name, std::string_view tensor, bool after_embedding = false) {
    builder_.add(name, op::AddNorm{.in = hidden_,
                                   .residual = residual_,
                                   .weight = builder_.norm(tensor, model_.facts.hidden),
                                   .out = normed_,
                                   .epsilon = model_.epsilon,
                                   .in_scale = after_embedding ? 1 : model_.branch_scale,
                                   .accumulate = !after_embedding});
  }

  void layer(int64_t index) {
    builder_.enter_layer(index);
    add_norm("attention.norm", "input_layernorm.weight", index == 0);
    build_attention(builder_, normed_, hidden_);
    const bool sparse = !model_.moe.in_layer.empty() && model_.moe.in_layer[index];
    add_norm(sparse ? "moe.norm" : "mlp.norm", "post_attention_layernorm.weight");
    (sparse ? build_moe : build_mlp)(builder_, normed_, hidden_);
  }

  void sample() {
    add_norm("head.norm", "model.norm.weight");
    const BufferId picked = builder_.activation("picked", Rows::kSamples, model_.facts.hidden);
    builder_.add("head.pick", op::PickSamples{normed_, picked});
    vocabulary_.sample(picked);
    if (layout_.speculation.on()) return accept();
    // With several stages, tokens return to the first through the leader.
    if (layout_.stages() > 1) return;
    builder_.add("sample.keep",
                 op::KeepTokens{vocabulary_.share_samples(), builder_.last_tokens()});
  }

  void accept() {
    const Speculation& speculation = layout_.speculation;
    builder_.add("chains.accept", op::Accept{vocabulary_.share_samples(), builder_.last_tokens(),
                                             last_positions(), speculation.simulated_chance});
    if (!speculation.has_draft_layer()) return;
    build_draft_layer(builder_, vocabulary_, {hidden_, residual_, normed_});
  }

  ShardBuilder& builder_;
  const Architecture& model_;
  const Layout& layout_;
  Vocabulary vocabulary_;
  BufferId hidden_;  // The last branch's output, not yet added to the residual.
  BufferId residual_;
  BufferId normed_;
};

void refuse_missing_features(const Config& config) {
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (config.flag(key, false)) config.refuse(key, "lockstep's projections have no biases");
  }
  const char* full_attention_only = "lockstep has no sliding-window or other local attention";
  if (config.flag("use_sliding_window", false)) {
    config.refuse("use_sliding_window", full_attention_only);
  }
  if (config.has("sliding_window") && !config.has("use_sliding_window")) {
    config.refuse("sliding_window", full_attention_only);
  }
  for (const std::string& type : config.texts("layer_types")) {
    // transformers has had several names for layers with an indexer.
    if (type != "full_attention" && !config.has("index_topk"))
      config.refuse("layer_types", full_attention_only);
  }
  config.choice("hidden_act", {"silu", "swish"});
}

}  // namespace

Architecture read_decoder(const Config& config) {
  refuse_missing_features(config);
  Architecture model;
  ModelFacts& facts = model.facts;
  facts.layers = config.integer("num_hidden_layers", kCount);
  facts.vocab_size = config.integer("vocab_size", {1, 1 << 24});
  facts.hidden = config.integer("hidden_size", kWidth);
  facts.heads = config.integer("num_attention_heads", kCount);
  facts.context_length = read_context_length(config);
  model.dense_width = config.integer("intermediate_size", kWidth);
  model.tied_head = config.flag("tie_word_embeddings", false);
  model.epsilon = static_cast<float>(config.number("rms_norm_eps", {1e-30, 1}, 1e-6));
  return model;
}

void build_decoder(ShardBuilder& builder) {
  Decoder(builder).build();
}

}  // namespace lockstep
