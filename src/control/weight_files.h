#pragma once

#include <string>
#include <vector>

#include "model/safetensors.h"

namespace lockstep {

struct WeightFileContents {
  std::string name;                   // Within the model's folder.
  std::vector<StoredTensor> tensors;  // By ascending offset.
};

// Where each tensor of a checkpoint lies, for messages that name a file and a place in it.
std::vector<WeightFileContents> list_weight_files(const std::string& folder);

}  // namespace lockstep
