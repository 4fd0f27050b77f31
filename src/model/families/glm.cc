// GLM-5 to 5.2: DeepSeek-V3.2 with other numbers. In 5.2, most layers share an indexer.
#include "model/families/families.h"

namespace lockstep {

Architecture read_glm_moe_dsa(const Config& config) {
  Architecture model = read_deepseek_v32(config.with_defaults(R"({"q_lora_rank": 2048})"));
  model.epsilon = static_cast<float>(config.number("rms_norm_eps", kPositive, 1e-5));
  IndexerSpec& indexer = std::get<MlaSpec>(model.attention).indexer.value();
  indexer.adjacent_pairs = config.flag("indexer_rope_interleave", true);
  return model;
}

}  // namespace lockstep
