#include "model/quantization_config.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "model/tensor_names.h"

namespace lockstep {
namespace {

using Syntax = ModuleList::Syntax;

constexpr const char* kExpertAlgorithm = "moe_quant_algo";

[[noreturn]] void refuse_format(const Config& config, std::string_view key) {
  config.refuse(key,
                "lockstep runs only unquantised checkpoints and these: fp8 (blocks of 128 x 128, "
                "with FP8, MXFP4 or NVFP4 experts), modelopt (NVFP4), compressed-tensors (FP8, "
                "INT4, MXFP4, NVFP4) and awq");
}

// Exporters differ in their use of capitals.
std::string word_at(const Config& config, std::string_view key, std::string_view fallback = "") {
  return lower_case(config.text(key, fallback));
}

QuantizationScheme for_all_projections(std::string method, const WeightFormat& format) {
  return {std::move(method), {{ModuleList::everything(), format}}};
}

void require_fp8_blocks(const Config& config, std::string_view key) {
  if (config.integers(key) != std::vector<int64_t>{kScaleBlock, kScaleBlock}) {
    config.refuse(key, "lockstep runs FP8 only in blocks of [128, 128]");
  }
}

WeightFormat int4_format(const Config& config, ScaleType scale_type, bool has_zero_points) {
  const int32_t group = config.integer("group_size", {-1, kWidth.most});
  if (group != 32 && group != 64 && group != 128) {
    config.refuse("group_size", "lockstep runs INT4 only in groups of 32, 64 or 128");
  }
  return {Element::kInt4, 1, group, scale_type, has_zero_points};
}

// Of one of the config_groups that ModelOpt and compressed-tensors share.
bool asks_for_fp4_inputs(const Config& group) {
  if (!group.holds_object("input_activations")) return false;
  const Config inputs = group.object("input_activations");
  return word_at(inputs, "type") == "float" && inputs.integer("num_bits", kCount, 8) == 4 &&
         inputs.integer("group_size", kWidth, kNvfp4.block_cols) == kNvfp4.block_cols;
}

WeightFormat nvfp4_format(bool fp4_inputs) {
  WeightFormat format = kNvfp4;
  if (fp4_inputs) format.input_element = Element::kE2M1;
  return format;
}

// Returns whether the algorithm is the one for activations too.
bool require_nvfp4(const Config& config) {
  const std::string algorithm = word_at(config, "quant_algo");
  if (algorithm != "nvfp4" && algorithm != "w4a16_nvfp4") refuse_format(config, "quant_algo");
  if (config.integer("group_size", kWidth, kNvfp4.block_cols) != kNvfp4.block_cols) {
    config.refuse("group_size", "NVFP4 has groups of 16");
  }
  return algorithm == "nvfp4";
}

// ModelOpt and compressed-tensors share this key.
bool asks_for_fp8_cache(const Config& config) {
  constexpr const char* kKey = "kv_cache_scheme";
  if (!config.has(kKey)) return false;
  const bool fp8 = config.holds_text(kKey)
                       ? word_at(config, kKey) == "fp8"
                       : word_at(config.object(kKey), "type") == "float" &&
                             config.object(kKey).integer("num_bits", kCount) == 8;
  if (!fp8) config.refuse(kKey, "lockstep quantises its KV cache only to FP8");
  return true;
}

bool modelopt_asks_for_fp8_cache(const Config& block) {
  const std::string cache = word_at(block, "kv_cache_quant_algo", "none");
  if (cache != "none" && cache != "fp8") {
    block.refuse("kv_cache_quant_algo", "lockstep quantises its KV cache only to FP8");
  }
  return cache == "fp8" || asks_for_fp8_cache(block);
}

// ModelOpt has converted the experts that the block lists. All else is as in the FP8 model, so the
// block's `ignore` does not mean unquantised.
void add_nvfp4_experts(const Config& block, QuantizationScheme& scheme) {
  constexpr const char* kListed = "quantized_layers";
  if (word_at(block, kExpertAlgorithm) != "nvfp4") refuse_format(block, kExpertAlgorithm);
  const Config listed = block.object(kListed);
  if (listed.keys().empty()) block.refuse(kListed, "it must name the experts that are in NVFP4");
  bool fp4_inputs = true;
  for (const std::string& name : listed.keys()) fp4_inputs &= require_nvfp4(listed.object(name));
  scheme.rules.insert(scheme.rules.begin(),
                      {ModuleList::keys_of(block, kListed), nvfp4_format(fp4_inputs)});
  scheme.fp8_cache = modelopt_asks_for_fp8_cache(block);
}

bool has_nvfp4_experts(const QuantizationScheme& scheme) {
  return scheme.method == "fp8" && scheme.rules.front().format.scale_type == ScaleType::kE4M3;
}

QuantizationScheme read_deepseek_fp8(const Config& config, const Config& block) {
  require_fp8_blocks(block, "weight_block_size");
  block.choice("fmt", {"e4m3", "float8_e4m3fn"});
  block.choice("activation_scheme", {"dynamic"});
  WeightFormat format = kBlockFp8;
  if (block.choice("scale_fmt", {"float", "ue8m0"}) == "ue8m0") {
    format.input_scale_format = ScaleFormat::kPowerOfTwo;
  }
  QuantizationScheme scheme = for_all_projections("fp8", format);
  const Config& holder = block.has("expert_dtype") ? block : config;
  if (holder.choice("expert_dtype", {"fp8", "fp4"}) == "fp4") {
    scheme.rules.insert(scheme.rules.begin(), {ModuleList("experts"), kMxfp4W4A8});
  }
  scheme.unquantised = {block, {"ignored_layers", "modules_to_not_convert"}, Syntax::kParts};
  if (block.has(kExpertAlgorithm)) add_nvfp4_experts(block, scheme);
  return scheme;
}

QuantizationScheme read_modelopt(const Config& outer) {
  const Config block = outer.has("quantization") ? outer.object("quantization") : outer;
  bool fp4_inputs = require_nvfp4(block);
  if (block.holds_object("config_groups")) {
    const Config groups = block.object("config_groups");
    for (const std::string& name : groups.keys())
      fp4_inputs &= asks_for_fp4_inputs(groups.object(name));
  }
  QuantizationScheme scheme = for_all_projections("modelopt", nvfp4_format(fp4_inputs));
  scheme.unquantised = {block, {"ignore", "exclude_modules"}, Syntax::kParts};
  scheme.fp8_cache = modelopt_asks_for_fp8_cache(block);
  return scheme;
}

QuantizationScheme read_awq(const Config& block) {
  if (block.integer(block.has("w_bit") ? "w_bit" : "bits", kCount) != 4) {
    block.refuse(block.has("w_bit") ? "w_bit" : "bits", "lockstep runs AWQ only in 4 bits");
  }
  for (const char* key : {"version", "format"}) {
    if (word_at(block, key, "gemm") != "gemm") {
      block.refuse(key, "lockstep reads only AWQ's \"gemm\" packing");
    }
  }
  if (!block.flag("zero_point", true)) block.refuse("zero_point", "AWQ's packing needs them");
  QuantizationScheme scheme =
      for_all_projections("awq", int4_format(block, ScaleType::kFloat16, true));
  scheme.unquantised = {block, {"modules_to_not_convert"}, Syntax::kSubstrings};
  return scheme;
}

// One scale for a tensor or a row is held as many equal ones, which the kernels take as they are.
WeightFormat compressed_fp8_format(const Config& weights) {
  const std::string strategy = weights.choice("strategy", {"tensor", "channel", "block"});
  if (strategy == "block") require_fp8_blocks(weights, "block_structure");
  return {Element::kE4M3, strategy == "channel" ? 1 : kScaleBlock, kScaleBlock};
}

WeightFormat compressed_format(const Config& weights, DType dtype) {
  const bool is_float = weights.choice("type", {"int", "float"}) == "float";
  const int32_t bits = weights.integer("num_bits", kCount);
  const bool symmetric = weights.flag("symmetric", true);
  if (is_float && !symmetric) weights.refuse("symmetric", "only INT4 may have zero points");
  if (is_float && bits == 8) return compressed_fp8_format(weights);
  if (bits != 4) refuse_format(weights, "num_bits");
  weights.choice("strategy", {"group", "tensor_group"});
  // The other orders give each column a group of its own choosing.
  if (weights.holds_text("actorder")) weights.choice("actorder", {"weight", "static"});
  if (!is_float) {
    const ScaleType scale_type = dtype == DType::kBF16  ? ScaleType::kBfloat16
                                 : dtype == DType::kF16 ? ScaleType::kFloat16
                                                        : ScaleType::kFloat32;
    return int4_format(weights, scale_type, !symmetric);
  }
  const int32_t group = weights.integer("group_size", kWidth);
  if (group != kNvfp4.block_cols && group != kMxfp4.block_cols) {
    weights.refuse("group_size", "NVFP4 has groups of 16, and MXFP4 of 32");
  }
  return group == kNvfp4.block_cols ? kNvfp4 : kMxfp4;
}

QuantizationScheme read_compressed_tensors(const Config& block, DType dtype) {
  if (!block.object("transform_config").keys().empty()) {
    block.refuse("transform_config", "lockstep does not rotate weights or activations");
  }
  block.object("sparsity_config").choice("format", {"dense"});
  QuantizationScheme scheme{.method = "compressed-tensors",
                            .unquantised = {block, {"ignore"}, Syntax::kNames},
                            .fp8_cache = asks_for_fp8_cache(block)};
  const Config groups = block.object("config_groups");
  for (const std::string& name : groups.keys()) {
    const Config group = groups.object(name);
    WeightFormat format =
        group.has("weights") ? compressed_format(group.object("weights"), dtype) : WeightFormat{};
    if (format == kNvfp4) format = nvfp4_format(asks_for_fp4_inputs(group));
    scheme.rules.push_back({{group, {"targets"}, Syntax::kNames}, format});
  }
  // A group that names a module beats one that takes them all.
  std::ranges::stable_partition(scheme.rules, [](const QuantizationScheme::Rule& rule) {
    return !rule.targets.has_everything();
  });
  return scheme;
}

// The method that one of SGLang's or vLLM's values of --quantization is a kernel for.
std::string_view method_of_flag(std::string_view flag) {
  if (flag.starts_with("modelopt")) return "modelopt";
  return flag == "awq_marlin" || flag == "moe_wna16" ? "awq" : flag;
}

}  // namespace

WeightFormat QuantizationScheme::format_of(std::string_view tensor) const {
  const std::string module(module_of(tensor));
  std::vector<std::string> aliases;
  if (has_deepseek_names) aliases = deepseek_names(module);
  for (const Rule& rule : rules) {
    if (rule.targets.contains(module, aliases)) {
      return unquantised.contains(module, aliases) ? WeightFormat{} : rule.format;
    }
  }
  return {};
}

void QuantizationScheme::correct(std::string modules, Element element) {
  if (method != "fp8") return;
  const WeightFormat format = element == Element::kE4M3   ? rules.back().format
                              : element == Element::kE2M1 ? kMxfp4W4A8
                                                          : WeightFormat{};
  rules.insert(rules.begin() + (has_nvfp4_experts(*this) ? 1 : 0),
               {ModuleList(std::move(modules)), format});
}

QuantizationScheme read_quantization_scheme(const Config& config, const std::string& modelopt_file,
                                            DType dtype) {
  const bool mixed = config.holds_object("quantization_config") &&
                     config.object("quantization_config").has(kExpertAlgorithm);
  if (!modelopt_file.empty() && !mixed)
    return read_modelopt({modelopt_file, "hf_quant_config.json"});
  if (!config.has("quantization_config")) return {};
  const Config block = config.object("quantization_config");
  const std::string method = word_at(block, "quant_method");
  if (method == "fp8") return read_deepseek_fp8(config, block);
  if (method == "awq") return read_awq(block);
  if (method == "compressed-tensors") return read_compressed_tensors(block, dtype);
  if (method.starts_with("modelopt") || (method.empty() && block.has("quant_algo"))) {
    return read_modelopt(block);
  }
  refuse_format(block, "quant_method");
}

bool apply_quantization_flag(std::string_view flag, QuantizationScheme& scheme) {
  if (flag.empty() || method_of_flag(flag) == scheme.method) return false;
  if (method_of_flag(flag) == "modelopt" && has_nvfp4_experts(scheme)) return false;
  if (flag == "fp8" && scheme.method.empty()) {
    scheme = for_all_projections("fp8", kBlockFp8);
    return true;
  }
  fail_input("--quantization is {}, but the checkpoint is {}: remove the flag", flag,
             scheme.method.empty() ? "not quantised" : "quantised by " + scheme.method);
}

}  // namespace lockstep
