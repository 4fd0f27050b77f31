#include "model/tensor_names.h"

#include <algorithm>
#include <array>
#include <span>

namespace lockstep {
namespace {

struct Renaming {
  std::string_view from;
  std::string_view to;
};

// Of the start of a name.
constexpr auto kModelRenamings = std::to_array<Renaming>({{"embed.", "model.embed_tokens."},
                                                          {"head.", "lm_head."},
                                                          {"norm.", "model.norm."},
                                                          {"hc_head_", "model.hc_head.hc_"},
                                                          {"layers.", "model.layers."},
                                                          {"mtp.", "model.mtp."}});
// Of what follows a layer's number. The first that fits counts.
constexpr auto kLayerRenamings =
    std::to_array<Renaming>({{"attn.indexer.compressor.", "self_attn.compressor.indexer."},
                             {"attn.indexer.", "self_attn.compressor.indexer."},
                             {"attn.", "self_attn."},
                             {"ffn.gate.bias.", "mlp.gate.e_score_correction_bias."},
                             {"ffn.", "mlp."},
                             {"attn_norm.", "input_layernorm."},
                             {"ffn_norm.", "post_attention_layernorm."},
                             {"hc_attn_", "attn_hc."},
                             {"hc_ffn_", "ffn_hc."},
                             {"hc_head_", "hc_head.hc_"}});
// Of any part after one of those.
constexpr auto kPartRenamings = std::to_array<Renaming>({{"wq_a.", "q_a_proj."},
                                                         {"wq_b.", "q_b_proj."},
                                                         {"wkv.", "kv_proj."},
                                                         {"wgate.", "gate_proj."},
                                                         {"wo_a.", "o_a_proj."},
                                                         {"wo_b.", "o_b_proj."},
                                                         {"weights_proj.", "scorer.weights_proj."},
                                                         {"q_norm.", "q_a_norm."},
                                                         {"norm.", "kv_norm."},
                                                         {"ape.", "position_bias."},
                                                         {"attn_sink.", "sinks."},
                                                         {"w1.", "gate_proj."},
                                                         {"w2.", "down_proj."},
                                                         {"w3.", "up_proj."}});

bool rename_at(std::string& name, size_t at, std::span<const Renaming> renamings) {
  const auto found = std::ranges::find_if(renamings, [&](const Renaming& renaming) {
    return std::string_view(name).substr(at).starts_with(renaming.from);
  });
  if (found == renamings.end()) return false;
  name.replace(at, found->from.size(), found->to);
  return true;
}

std::string with_transformers_words(std::string_view stored) {
  std::string name = std::string(stored) + ".";  // Now every part ends in a dot.
  const auto next_part = [&](size_t at) {
    return std::min(name.find('.', at), name.size() - 1) + 1;
  };
  rename_at(name, 0, kModelRenamings);
  if (name.starts_with("model.layers.") || name.starts_with("model.mtp.")) {
    size_t at = next_part(next_part(next_part(0)));
    const bool renamed = rename_at(name, at, kLayerRenamings);
    for (; renamed && at < name.size(); at = next_part(at)) {
      if (rename_at(name, at, kPartRenamings)) break;
    }
  }
  name.pop_back();
  return name;
}

// Replaces the first of transformers' words that any of `renamings` would have written.
std::string renamed_back(std::string name, std::span<const Renaming> renamings) {
  for (size_t at = name.find('.'); at != std::string::npos; at = name.find('.', at + 1)) {
    // The last that fits, since the indexer's own matrices are outside its compressor.
    const Renaming* found = nullptr;
    for (const Renaming& renaming : renamings) {
      const bool fits = std::string_view(name).substr(at + 1).starts_with(renaming.to);
      if (fits && (found == nullptr || renaming.to.size() >= found->to.size())) found = &renaming;
    }
    if (found != nullptr) return name.replace(at + 1, found->to.size(), found->from);
  }
  return name;
}

}  // namespace

std::vector<std::string> deepseek_names(std::string_view module) {
  const std::string name = std::string(module) + ".";
  const std::string own_part = renamed_back(name, kPartRenamings);
  const std::string own_words = renamed_back(own_part, kLayerRenamings);
  std::vector names{own_words.substr(own_words.find('.') + 1), own_words, own_part,
                    renamed_back(name, kLayerRenamings)};
  for (std::string& each : names) each.pop_back();
  return names;
}

std::string text_model_name(std::string_view stored) {
  const auto remove = [&](std::string_view prefix) {
    const bool found = stored.starts_with(prefix);
    if (found) stored.remove_prefix(prefix.size());
    return found;
  };
  if (remove("model.language_model.")) return "model." + std::string(stored);
  if (remove(kTextModelPrefix) && !stored.starts_with("model") && !stored.starts_with("lm_head")) {
    return "model." + std::string(stored);
  }
  return with_transformers_words(stored);
}

std::string weight_name(std::string_view stored) {
  const bool packed = stored.ends_with(".weight_packed") || stored.ends_with(".qweight");
  return packed ? text_model_name(module_of(stored)) + ".weight" : text_model_name(stored);
}

}  // namespace lockstep
