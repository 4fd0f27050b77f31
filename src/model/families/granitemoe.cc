#include "model/families/families.h"
#include "model/layers.h"

namespace lockstep {

Architecture read_granitemoe(const Config& config) {
  const auto multiplier = [&](const char* key) {
    return static_cast<float>(config.number(key, kPositive, 1));
  };
  Architecture model = read_llama(config);
  std::get<GqaSpec>(model.attention).softmax_scale = multiplier("attention_multiplier");
  model.embedding_scale = multiplier("embedding_multiplier");
  model.branch_scale = multiplier("residual_multiplier");
  model.logit_scale = 1 / multiplier("logits_scaling");

  read_experts(config, "intermediate_size", model);
  // A softmax over the chosen logits is the softmax over all of them, renormalised.
  model.moe.routing.renormalise = true;
  model.moe.router = "block_sparse_moe.router.layer.weight";
  model.moe.stacked_gate_up = "block_sparse_moe.input_linear.weight";
  model.moe.stacked_down = "block_sparse_moe.output_linear.weight";
  return model;
}

}  // namespace lockstep
