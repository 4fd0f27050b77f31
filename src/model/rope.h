#pragma once

#include <cstdint>
#include <vector>

#include "model/config.h"

namespace lockstep {

struct RopeSpec {
  std::vector<float> frequencies;  // Radians per position, for each pair of dimensions.
  float scale = 1;                 // Of cosine and sine.
  float yarn_softmax_factor = 1;   // What DeepSeek's attention multiplies its softmax scale by.
  bool adjacent_pairs = false;
};

// For heads that rotate `dimensions` values, an even number.
RopeSpec read_rope(const Config& config, int32_t dimensions);
// The same, by `rope`: one of the config's objects that is like rope_scaling.
RopeSpec read_rope(const Config& config, const Config& rope, double theta, int32_t dimensions);

// The config's rope_scaling, in either spelling.
Config rope_object(const Config& config);
// Throws if that holds objects, as those of models with several RoPEs do.
void refuse_ropes_by_layer(const Config& rope);
inline constexpr Bounds kTheta{1.001, 1e30};

// The longest context that the model was made for: max_position_embeddings, or more where linear
// scaling or YaRN stretches the original length beyond it.
int32_t read_context_length(const Config& config);

}  // namespace lockstep
