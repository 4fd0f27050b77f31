#include "model/weight_digest.h"

#include <algorithm>

#include "model/safetensors.h"

namespace lockstep {
namespace {

constexpr int64_t kMostSampledBytes = int64_t{64} << 20;
constexpr int64_t kMostSampledTensors = 4096;

}  // namespace

std::vector<NamedSetting> weight_facts(const std::string& folder) {
  const std::vector<WeightFileContents> files = list_weight_files(folder);
  int64_t tensors = 0;
  int64_t bytes = 0;
  for (const WeightFileContents& file : files) {
    tensors += std::ssize(file.tensors);
    for (const StoredTensor& tensor : file.tensors) bytes += tensor.bytes;
  }
  const int64_t stride = ceil_div(tensors, kMostSampledTensors);
  const int64_t share =
      bytes <= kMostSampledBytes ? bytes : kMostSampledBytes / ceil_div(tensors, stride);

  std::vector<NamedSetting> facts;
  std::string sample;
  for (const WeightFileContents& file : files) {
    const WeightFile source(folder + "/" + file.name);
    NamedSetting& fact = facts.emplace_back(NamedSetting{"the digest of " + file.name});
    for (size_t i = 0; i < file.tensors.size(); i += stride) {
      const StoredTensor& tensor = file.tensors[i];
      // The end, since that is what an interrupted copy lacks.
      sample.resize(std::min(share, tensor.bytes));
      source.read(tensor.offset + tensor.bytes - std::ssize(sample), std::ssize(sample),
                  sample.data());
      fact.parts.push_back(hash_bytes(sample) ^ hash_bytes(tensor.name));
      fact.part_names.push_back(tensor.name);
    }
    fact.value = hex_digest(wire::encode(fact.parts));
  }
  return facts;
}

std::string weight_digest(const std::string& folder) {
  return hex_digest(wire::encode(weight_facts(folder)));
}

}  // namespace lockstep
