#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"

namespace lockstep {

class TextModel;

// What a request gets where it names no value of its own.
struct SamplingDefaults {
  std::optional<double> temperature;
  std::optional<int32_t> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
};

// From a generation_config.json, which must exist. Throws an input error that names it.
SamplingDefaults read_sampling_defaults(const std::string& path);

// What the front knows of the model behind its engine.
struct ServedModel {
  std::string name;  // As /v1/models lists it.
  std::string path;  // As the user gave it: a folder or a Hugging Face id.
  std::string tokenizer_path;
  std::shared_ptr<const TextModel> text;  // Null under --skip-tokenizer-init.
  std::vector<Token> eos_tokens;
  SamplingDefaults sampling;
  uint64_t random_seed = 0;  // Requests without a seed draw theirs from it, in order of arrival.
};

}  // namespace lockstep
