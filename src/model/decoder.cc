#include "model/layers.h"
#include "model/rope.h"
#include "model/stage.h"

namespace lockstep {
namespace {

// A pre-norm residual stack.
class Decoder final : public LayerStack {
 public:
  explicit Decoder(ShardBuilder& builder)
      : builder_(builder),
        model_(builder.model),
        hidden_(builder.activation("hidden", Rows::kTokens, model_.facts.hidden)),
        residual_(builder.activation("residual", Rows::kTokens, model_.facts.hidden, DType::kF32)),
        normed_(builder.activation("normed", Rows::kTokens, model_.facts.hidden)) {}

  BufferId embeddings() const override { return hidden_; }

  std::vector<Handover> handed_to(int64_t layer) override {
    std::vector<Handover> all = {{"hidden", hidden_}, {"residual", residual_}};
    const BufferId selection = selection_entering(builder_, layer);
    if (selection.valid()) all.push_back({"selection", selection});
    return all;
  }

  void layer(int64_t index) override {
    add_norm("attention.norm", "input_layernorm.weight", index == 0);
    build_attention(builder_, normed_, hidden_);
    const bool sparse = !model_.moe.in_layer.empty() && model_.moe.in_layer[index];
    add_norm(sparse ? "moe.norm" : "mlp.norm", "post_attention_layernorm.weight");
    sparse ? build_moe(builder_, normed_, hidden_) : build_mlp(builder_, normed_, hidden_);
  }

  BufferId final_states() override {
    add_norm("head.norm", "model.norm.weight");
    return normed_;
  }

  void draft(Vocabulary& vocabulary) override {
    build_draft_layer(builder_, vocabulary, {hidden_, residual_, normed_});
  }

 private:
  void add_norm(std::string_view name, std::string_view tensor, bool after_embedding = false) {
    builder_.add(name, op::AddNorm{.in = hidden_,
                                   .residual = residual_,
                                   .weight = builder_.norm(tensor, model_.facts.hidden),
                                   .out = normed_,
                                   .epsilon = model_.epsilon,
                                   .in_scale = after_embedding ? 1 : model_.branch_scale,
                                   .accumulate = !after_embedding});
  }

  ShardBuilder& builder_;
  const Architecture& model_;
  BufferId hidden_;  // The last branch's output, not yet added to the residual.
  BufferId residual_;
  BufferId normed_;
};

void refuse_local_attention(const Config& config) {
  const char* full_attention_only = "lockstep has no sliding-window or other local attention";
  if (config.flag("use_sliding_window", false)) {
    config.refuse("use_sliding_window", full_attention_only);
  }
  if (config.has("sliding_window") && !config.has("use_sliding_window")) {
    config.refuse("sliding_window", full_attention_only);
  }
  for (const std::string& type : config.texts("layer_types")) {
    // transformers has had several names for layers with an indexer.
    const bool indexed = config.has("index_topk") &&
                         (type == "indexed_attention" || type.ends_with("sparse_attention"));
    if (type != "full_attention" && !indexed) config.refuse("layer_types", full_attention_only);
  }
  if (config.has("attention_chunk_size")) {
    config.refuse("attention_chunk_size", full_attention_only);
  }
}

}  // namespace

Architecture read_basics(const Config& config) {
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (config.flag(key, false)) config.refuse(key, "lockstep's projections have no biases");
  }
  if (!config.flag("is_causal", true)) {
    config.refuse("is_causal", "lockstep's tokens attend only to those before them");
  }
  if (!config.object("per_layer_config").keys().empty()) {
    config.refuse("per_layer_config", "lockstep gives all layers the same settings");
  }
  config.choice("hidden_act", {"silu", "swish"});
  Architecture model;
  ModelFacts& facts = model.facts;
  facts.layers = config.integer("num_hidden_layers", kCount);
  facts.vocab_size = config.integer("vocab_size", {1, 1 << 24});
  facts.hidden = config.integer("hidden_size", kWidth);
  facts.heads = config.integer("num_attention_heads", kCount);
  facts.context_length = read_context_length(config);
  facts.tied_head = config.flag("tie_word_embeddings", false);
  model.epsilon = static_cast<float>(config.number("rms_norm_eps", {1e-30, 1}, 1e-6));
  return model;
}

Architecture read_decoder(const Config& config) {
  refuse_local_attention(config);
  Architecture model = read_basics(config);
  model.dense_width = config.integer("intermediate_size", kWidth);
  model.build = [](ShardBuilder& builder) {
    Decoder decoder(builder);
    build_stage(builder, decoder);
  };
  return model;
}

}  // namespace lockstep
