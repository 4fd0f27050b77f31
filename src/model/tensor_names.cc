#include "model/tensor_names.h"

namespace lockstep {

std::string text_model_name(std::string_view stored) {
  const auto remove = [&](std::string_view prefix) {
    const bool found = stored.starts_with(prefix);
    if (found) stored.remove_prefix(prefix.size());
    return found;
  };
  if (remove("model.language_model.")) return "model." + std::string(stored);
  if (remove(kTextModelPrefix) && !stored.starts_with("model") && !stored.starts_with("lm_head")) {
    return "model." + std::string(stored);
  }
  return std::string(stored);
}

std::string weight_name(std::string_view stored) {
  const bool packed = stored.ends_with(".weight_packed") || stored.ends_with(".qweight");
  return packed ? text_model_name(module_of(stored)) + ".weight" : text_model_name(stored);
}

}  // namespace lockstep
