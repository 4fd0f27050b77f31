#include "control/weight_files.h"

#include <algorithm>

namespace lockstep {

std::vector<WeightFileContents> list_weight_files(const std::string& folder) {
  const std::string prefix = folder + "/";
  const std::string index = prefix + kWeightsIndexFile;
  std::vector<WeightFileContents> files;
  for (const std::string& name : file_exists(index) ? read_safetensors_index(index)
                                                    : std::vector<std::string>{kWeightsFile}) {
    files.push_back({name, read_safetensors_header(prefix + name)});
    std::ranges::sort(files.back().tensors, {}, &StoredTensor::offset);
  }
  return files;
}

}  // namespace lockstep
