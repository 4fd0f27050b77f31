#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/config.h"
#include "model/module_list.h"
#include "program/weight_format.h"

// What a checkpoint says about its own quantisation, in any of the published spellings.
namespace lockstep {

struct QuantizationScheme {
  struct Rule {
    ModuleList targets;
    WeightFormat format;
  };

  std::string method;               // As in "awq". Empty if nothing is quantised.
  std::vector<Rule> rules;          // The first that has a module decides.
  ModuleList unquantised;           // These beat the rules.
  bool fp8_cache = false;           // Whether it is meant to be served with an FP8 KV cache.
  bool has_deepseek_names = false;  // Whether its lists may use deepseek_names().

  // Of the projection whose weights model code calls `tensor`.
  WeightFormat format_of(std::string_view tensor) const;
  // Under the method "fp8", makes these modules unquantised, FP8 or MXFP4, whatever the config
  // says. Those that it lists as NVFP4 stay so.
  void correct(std::string modules, Element element);
};

// `modelopt_file` is the text of hf_quant_config.json, or empty. It beats the config's own word,
// but for an FP8 model with NVFP4 experts, whose config repeats the file and says more.
// `dtype` is the model's. Throws an input error that names the key, and the formats that there are.
QuantizationScheme read_quantization_scheme(const Config& config, const std::string& modelopt_file,
                                            DType dtype);

// Applies --quantization `flag`, which may be empty. "fp8" rounds an unquantised checkpoint, and
// this then returns true. Otherwise the flag must name the checkpoint's own method.
bool apply_quantization_flag(std::string_view flag, QuantizationScheme& scheme);

}  // namespace lockstep
