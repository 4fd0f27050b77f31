#include <algorithm>

#include "base/error.h"
#include "model/families/families.h"
#include "model/layers.h"

namespace lockstep {
namespace {

// For each layer, whether the list at `key` says `yes` and not `no`. The list may be longer, as it
// is when an override cuts layers off.
std::vector<bool> read_layer_list(const Config& config, std::string_view key, int32_t layers,
                                  std::string_view yes, std::string_view no) {
  std::vector<std::string> words;
  if (config.holds_text(key)) {
    for (const char letter : config.text(key, "")) words.emplace_back(1, letter);
  } else {
    words = config.texts(key);
  }
  const auto is_known = [&](const std::string& word) { return word == yes || word == no; };
  if (std::ssize(words) < layers || !std::ranges::all_of(words, is_known)) {
    config.refuse(key, fmt::format("it must say {} or {} for each of {} layers", yes, no, layers));
  }
  std::vector<bool> result(layers);
  for (int32_t layer = 0; layer < layers; ++layer) result[layer] = words[layer] == yes;
  return result;
}

// The config has three ways to say which layers have an indexer.
std::vector<bool> read_indexed_layers(const Config& config, int32_t layers) {
  for (const char* key : {"indexer_types", "index_topk_pattern"}) {
    if (!config.has(key)) continue;
    const bool letters = config.holds_text(key);
    return read_layer_list(config, key, layers, letters ? "F" : "full", letters ? "S" : "shared");
  }
  const int32_t period = std::max(1, config.integer("index_topk_freq", {0, kCount.most}, 1));
  const int32_t offset = config.integer("index_skip_topk_offset", {0, kCount.most}, 2);
  std::vector<bool> indexed(layers);
  for (int32_t layer = 0; layer < layers; ++layer) {
    indexed[layer] = std::max(layer - offset + 1, 0) % period == 0;
  }
  return indexed;
}

Architecture read_deepseek(const Config& config) {
  Architecture model = read_decoder(config);
  model.attention =
      read_mla(config.with_defaults(R"({"q_lora_rank": 1536, "rope_interleave": true})"));
  read_experts(config, "moe_intermediate_size", model);
  if (config.integer("moe_layer_freq", kCount, 1) != 1) {
    config.refuse("moe_layer_freq", "lockstep supports only 1");
  }
  const int32_t layers = model.facts.layers;
  if (config.has("mlp_layer_types")) {
    model.moe.in_layer = read_layer_list(config, "mlp_layer_types", layers, "sparse", "dense");
  } else {
    const int32_t dense = config.integer("first_k_dense_replace", {0, kCount.most});
    std::fill_n(model.moe.in_layer.begin(), std::min(dense, layers), false);
  }
  model.moe.shared_width = config.integer("n_shared_experts", {0, 1024}, 0) * model.moe.width;
  model.moe.routing.scale = static_cast<float>(config.number("routed_scaling_factor", kPositive));
  return model;
}

void read_groups(const Config& config, int32_t group_top, Architecture& model) {
  const ModelFacts& facts = model.facts;
  const int32_t groups = config.integer("n_group", kCount);
  if (facts.experts % groups != 0 || (groups > 1 && facts.experts / groups < group_top)) {
    config.refuse("n_group", fmt::format("it must cut the {} routed experts into equal groups of "
                                         "at least {}",
                                         facts.experts, group_top));
  }
  const int32_t kept = config.integer("topk_group", {1, static_cast<double>(groups)});
  if (kept * (facts.experts / groups) < facts.experts_per_token) {
    config.refuse("topk_group",
                  fmt::format("that leaves fewer experts than num_experts_per_tok, {}",
                              facts.experts_per_token));
  }
  model.moe.routing.groups = groups;
  model.moe.routing.groups_kept = kept;
  model.moe.routing.group_top = group_top;
}

// What V3 and V3.2 have in common.
Architecture read_v3_decoder(const Config& given) {
  const Config config = given.with_defaults(R"({"n_shared_experts": 1, "norm_topk_prob": true})");
  Architecture model = read_deepseek(config);
  config.choice("scoring_func", {"sigmoid"});
  config.choice("topk_method", {"noaux_tc"});
  read_groups(config, 2, model);
  model.moe.routing.scoring = op::Scoring::kSigmoid;
  model.moe.routing.renormalise = config.flag("norm_topk_prob", false);
  model.moe.router_bias = "mlp.gate.e_score_correction_bias";
  const std::string_view drafts = config.spelling({"num_nextn_predict_layers", "num_mtp_layers"});
  model.facts.has_draft_layer = config.integer(drafts, {0, kCount.most}, 0) > 0;
  model.facts.draft_tensor = fmt::format("model.layers.{}.eh_proj.weight", model.facts.layers);
  return model;
}

}  // namespace

Architecture read_deepseek_v2(const Config& config) {
  Architecture model = read_deepseek(config.with_defaults(R"({"n_shared_experts": 2})"));
  config.choice("scoring_func", {"softmax"});
  if (config.choice("topk_method", {"greedy", "group_limited_greedy"}) != "greedy") {
    read_groups(config, 1, model);
  }
  // DeepSeek's code then renormalises instead of scaling, transformers ignores the key, and other
  // engines do both. No published V2 checkpoint sets it.
  if (config.flag("norm_topk_prob", false)) {
    config.refuse("norm_topk_prob",
                  "implementations of deepseek_v2 disagree on its meaning; set it to false");
  }
  return model;
}

Architecture read_deepseek_v3(const Config& config) {
  // vLLM would then run the indexer, and transformers would not.
  if (config.has("index_topk")) {
    config.refuse("index_topk",
                  "this model_type has no indexer: make it deepseek_v32, with the architecture "
                  "DeepseekV32ForCausalLM, or set the key to null for dense attention");
  }
  return read_v3_decoder(config);
}

Architecture read_deepseek_v32(const Config& config) {
  Architecture model = read_v3_decoder(config);
  auto& mla = std::get<MlaSpec>(model.attention);
  if (mla.query_rank == 0) config.refuse("q_lora_rank", "the indexer's queries come from it");
  const Bounds holds_rotation{static_cast<double>(mla.rope_dim), kCount.most};
  mla.indexer = {.heads = config.integer("index_n_heads", kCount),
                 .head_dim = config.integer("index_head_dim", holds_rotation),
                 .top_k = config.integer("index_topk", kWidth),
                 .adjacent_pairs = config.flag("indexer_rope_interleave", false)};
  const std::vector<bool> indexed = read_indexed_layers(config, model.facts.layers);
  if (!indexed.front()) {
    fail_input("config.json gives layer 0 a shared indexer, but no layer comes before it");
  }
  for (int32_t layer = 0; layer < model.facts.layers; ++layer) {
    if (!indexed[layer]) mla.indexer->sharing_layers.insert(layer);
  }
  return model;
}

}  // namespace lockstep
