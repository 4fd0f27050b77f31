#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"

namespace lockstep {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

struct StoredTensor {
  std::string name;
  std::string type;            // As the file spells it, as in "BF16".
  std::optional<DType> dtype;  // Absent unless it is float32, bfloat16 or float16.
  std::vector<int64_t> shape;
  int64_t offset = 0;  // In bytes, from the start of the file.
  int64_t bytes = 0;
};

// The tensors of one file, each of which lies within it. Throws an input error otherwise.
std::vector<StoredTensor> read_safetensors_header(const std::string& path);

// The files that an index names, sorted, each once. None leads out of the index's folder.
std::vector<std::string> read_safetensors_index(const std::string& path);

}  // namespace lockstep
