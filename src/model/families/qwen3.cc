#include <algorithm>

#include "model/families/families.h"
#include "model/layers.h"

namespace lockstep {

Architecture read_qwen3(const Config& config) {
  Architecture model = read_decoder(config);
  GqaSpec attention = read_gqa(config, model.facts, 128);
  attention.normalises_heads = true;
  model.attention = std::move(attention);
  return model;
}

Architecture read_qwen3_moe(const Config& config) {
  Architecture model = read_llama(config);
  std::get<GqaSpec>(model.attention).normalises_heads = true;

  // transformers 5 writes the second spelling.
  read_experts(config, config.has("num_experts") ? "num_experts" : "num_local_experts",
               "moe_intermediate_size", model);
  model.moe.routing.renormalise = config.flag("norm_topk_prob", false);
  const int32_t step = config.integer("decoder_sparse_step", kCount, 1);
  const std::vector<int64_t> dense = config.integers("mlp_only_layers");
  for (int32_t layer = 0; layer < model.facts.layers; ++layer) {
    model.moe.in_layer[layer] = (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
  }
  return model;
}

}  // namespace lockstep
