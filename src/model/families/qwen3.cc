#include <algorithm>

#include "model/families/families.h"
#include "model/layers.h"

namespace lockstep {

Architecture read_qwen3(const Config& config) {
  Architecture model = read_decoder(config);
  GqaSpec attention =
      read_gqa(config.with_defaults(R"({"num_key_value_heads": 32})"), model.facts, 128);
  attention.normalises_heads = true;
  model.attention = std::move(attention);
  return model;
}

Architecture read_qwen3_moe(const Config& config) {
  Architecture model = read_llama(config.with_defaults(R"({"num_key_value_heads": 4})"));
  std::get<GqaSpec>(model.attention).normalises_heads = true;

  read_experts(config, "moe_intermediate_size", model);
  model.moe.routing.renormalise = config.flag("norm_topk_prob", false);
  const int32_t step = config.integer("decoder_sparse_step", kCount, 1);
  const std::vector<int64_t> dense = config.integers("mlp_only_layers");
  for (int32_t layer = 0; layer < model.facts.layers; ++layer) {
    model.moe.in_layer[layer] = (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
  }
  return model;
}

}  // namespace lockstep
