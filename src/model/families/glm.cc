// GLM-5 to 5.2: DeepSeek-V3.2 with other numbers, and layers that share an indexer.
#include <algorithm>

#include "base/error.h"
#include "model/families/families.h"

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

}  // namespace

Architecture read_glm_moe_dsa(const Config& config) {
  Architecture model = read_deepseek_v32(config);
  const int32_t layers = model.facts.layers;
  if (config.has("mlp_layer_types")) {
    model.moe.in_layer = read_layer_list(config, "mlp_layer_types", layers, "sparse", "dense");
  }
  IndexerSpec& indexer = std::get<MlaSpec>(model.attention).indexer.value();
  indexer.adjacent_pairs = config.flag("indexer_rope_interleave", true);
  const std::vector<bool> indexed = read_indexed_layers(config, layers);
  if (!indexed.front()) {
    fail_input("config.json gives layer 0 a shared indexer, but no layer comes before it");
  }
  for (int32_t layer = 0; layer < layers; ++layer) {
    if (!indexed[layer]) indexer.sharing_layers.insert(layer);
  }
  return model;
}

}  // namespace lockstep
