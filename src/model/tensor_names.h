#pragma once

#include <string>
#include <string_view>
#include <vector>

// Model code names tensors as transformers does those of a text-only, unquantised model. These
// translate.
namespace lockstep {

inline constexpr const char* kEmbeddingTensor = "model.embed_tokens.weight";
inline constexpr const char* kHeadTensor = "lm_head.weight";

// What a checkpoint with a vision tower puts before the names of its text model.
inline constexpr std::string_view kTextModelPrefix = "language_model.";

// The name of a tensor or module without that prefix, wherever its exporter has put it, and with
// transformers' words for those of DeepSeek's own code, in which V4 is published.
std::string text_model_name(std::string_view stored);

// The same, and "x.weight" for the tensor that holds the packed codes of "x".
std::string weight_name(std::string_view stored);

// The other names that lists of V4's modules have for one in a layer: DeepSeek's, and those with
// only some of its words, as vLLM and llm-compressor write them.
std::vector<std::string> deepseek_names(std::string_view module);

// "x" for "x.weight".
inline std::string_view module_of(std::string_view tensor) {
  return tensor.substr(0, tensor.rfind('.'));
}

}  // namespace lockstep
