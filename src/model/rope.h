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

}  // namespace lockstep
