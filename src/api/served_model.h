#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "plan/request.h"
#include "plan/request_defaults.h"

namespace lockstep {

class TextModel;

// What the front knows of the model behind its engine.
struct ServedModel {
  std::string name;                  // As replies give it.
  std::vector<std::string> aliases;  // /v1/models lists these after it.
  std::string path;                  // As the user gave it: a folder or a Hugging Face id.
  std::string tokenizer_path;
  std::shared_ptr<const TextModel> text;  // Null under --skip-tokenizer-init.
  std::vector<Token> eos_tokens;
  SamplingDefaults sampling;
  RequestDefaults requests;
  uint64_t random_seed = 0;  // Requests without a seed draw theirs from it, in order of arrival.

  bool has_name(std::string_view other) const {
    return other == name || std::find(aliases.begin(), aliases.end(), other) != aliases.end();
  }
};

}  // namespace lockstep
