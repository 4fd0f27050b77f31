#include "model/model.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "base/file.h"
#include "model/families/families.h"
#include "model/layers.h"

namespace lockstep {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  Architecture (*read)(const Config&);
};

constexpr std::array kFamilies{
    Family{"deepseek_v2", "DeepseekV2ForCausalLM", read_deepseek_v2},
    Family{"deepseek_v3", "DeepseekV3ForCausalLM", read_deepseek_v3},
    Family{"deepseek_v32", "DeepseekV32ForCausalLM", read_deepseek_v32},
    Family{"deepseek_v4", "DeepseekV4ForCausalLM", read_deepseek_v4},
    Family{"deepseek_ref", "DeepseekV4ForCausalLM", read_deepseek_v4},  // SGLang's FP8 copy.
    Family{"glm_moe_dsa", "GlmMoeDsaForCausalLM", read_glm_moe_dsa},
    Family{"granitemoe", "GraniteMoeForCausalLM", read_granitemoe},
    Family{"kimi_k2", "DeepseekV3ForCausalLM", read_deepseek_v3},
    Family{"kimi_k25", "KimiK25ForConditionalGeneration", read_deepseek_v3},
    Family{"llama", "LlamaForCausalLM", read_llama},
    Family{"qwen3", "Qwen3ForCausalLM", read_qwen3},
    Family{"qwen3_moe", "Qwen3MoeForCausalLM", read_qwen3_moe},
};

// Either key may be absent, but both must fit: a classifier has its base model's type, and a new
// model may borrow an older one's architecture name.
const Family& find_family(const Config& config) {
  const std::string type = config.text("model_type", "");
  const std::vector<std::string> names = config.texts("architectures");
  if (type.starts_with("deepseek_v41")) {
    config.refuse("model_type",
                  "lockstep does not run DeepSeek-V4.1, whose layers share their caches and have "
                  "Engram tables; it runs V4-Flash and V4-Pro");
  }
  std::string known;
  for (const Family& family : kFamilies) {
    const bool named = std::ranges::count(names, family.architecture) > 0;
    if (type.empty() ? named : type == family.model_type && (named || names.empty())) return family;
    known +=
        fmt::format("{}{} ({})", known.empty() ? "" : ", ", family.architecture, family.model_type);
  }
  fail_input("config.json: unknown architecture \"{}\" with model_type \"{}\"; lockstep runs {}",
             names.empty() ? "" : names.front(), type, known);
}

DType declared_dtype(const Config& config) {
  const std::string name = config.choice(config.has("dtype") ? "dtype" : "torch_dtype",
                                         {"bfloat16", "float16", "float32"});
  if (name == "float16") return DType::kF16;
  return name == "float32" ? DType::kF32 : DType::kBF16;
}

SamplingDefaults read_sampling(const Config& generation) {
  const auto number = [&](const char* key, Bounds bounds) -> std::optional<double> {
    if (!generation.has(key)) return std::nullopt;
    return generation.number(key, bounds);
  };
  SamplingDefaults defaults{.temperature = number("temperature", {0, kPositive.most}),
                            .top_p = number("top_p", {kPositive.least, 1}),
                            .min_p = number("min_p", {0, 1}),
                            .repetition_penalty = number("repetition_penalty", kPositive)};
  if (generation.has("top_k")) {
    defaults.top_k =
        std::max(0, generation.integer("top_k", {-1, std::numeric_limits<int32_t>::max()}));
  }
  return defaults;
}

// An id beyond the vocabulary, as an override of its size leaves behind, can never be produced.
std::vector<Token> read_end_tokens(const Config& config, const Config& generation, Range known) {
  std::vector<Token> tokens;
  for (const Config* file : {&config, &generation}) {
    for (const int64_t token : file->integers("eos_token_id")) {
      if (known.contains(token)) tokens.push_back(static_cast<Token>(token));
    }
  }
  std::sort(tokens.begin(), tokens.end());
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

std::optional<ScaleFormat> fp8_scaling_of_experts(const Architecture& model) {
  std::optional<ScaleFormat> scaling;
  for (size_t layer = 0; layer < model.moe.in_layer.size(); ++layer) {
    if (!model.moe.in_layer[layer]) continue;
    const WeightFormat format = model.quantization.format_of(
        fmt::format("model.layers.{}.mlp.experts.0.gate_proj.weight", layer));
    const bool in_fp8_blocks = format.element == Element::kE4M3 && format.block_rows > 1;
    if (!in_fp8_blocks && format.input_element != Element::kE4M3) return std::nullopt;
    scaling = format.input_scale_format;
  }
  return scaling;
}

void read_quantization(const Config& config, const ModelSource& source, Architecture& model) {
  model.quantization =
      read_quantization_scheme(config, source.modelopt_config, declared_dtype(config));
  model.quantization.has_deepseek_names = model.has_deepseek_names;
  if (!model.quantization.method.empty() && !model.moe.stacked_gate_up.empty()) {
    fail_input("the checkpoint is quantised by {}, but lockstep runs {} unquantised only",
               model.quantization.method, model.facts.family);
  }
  if (model.obeys_stored_elements) {
    for (const StoredElement& stored : source.stored_elements) {
      model.quantization.correct(stored.modules, stored.element);
    }
  }
  for (QuantizationScheme::Rule& rule : model.quantization.rules) {
    if (source.lacks_input_scales && rule.format.has_fp4_inputs()) rule.format = kNvfp4;
  }
  model.facts.rounds_to_fp8 = apply_quantization_flag(source.quantization_flag, model.quantization);
  model.facts.fp8_experts = fp8_scaling_of_experts(model);
  model.facts.fp8_cache = model.quantization.fp8_cache;
}

Architecture read_architecture(const ModelSource& source) {
  const Config config(source.config, "config.json");
  const Config generation(source.generation_config.empty() ? "{}" : source.generation_config,
                          "generation_config.json");
  const Family& family = find_family(config);
  Architecture model = family.read(config);
  ModelFacts& facts = model.facts;
  if (facts.family.empty()) facts.family = family.model_type;
  facts.matrix_dtype = source.stored_dtype ? *source.stored_dtype : declared_dtype(config);
  if (source.tied_tensors == TiedTensors::kDifferent) facts.tied_head = false;
  if (source.tied_tensors == TiedTensors::kOnlyHead) model.embedding_tensor = kHeadTensor;
  read_quantization(config, source, model);
  facts.end_tokens = read_end_tokens(config, generation, {0, facts.vocab_size});
  facts.sampling = read_sampling(generation);
  return model;
}

void check_layout(const Layout& layout, const ModelFacts& facts) {
  int64_t next = 0;
  for (const Range layers : layout.stage_layers) {
    next = layers.begin == next && layers.end > next ? layers.end : -1;
  }
  if (next != facts.layers) {
    fail_input(
        "the {} pipeline stages must cover the model's {} layers in order, with at least one layer "
        "each",
        layout.stages(), facts.layers);
  }
  if (layout.expert_sets < 1 || layout.stage_width() % layout.expert_sets != 0) {
    fail_input("the expert-parallel size, {}, must divide the {} ranks of a stage",
               layout.expert_sets, layout.stage_width());
  }
}

}  // namespace

ModelSource read_model_source(const std::string& folder, std::string_view override_args) {
  const std::string config = folder + "/config.json";
  const std::string generation = folder + "/generation_config.json";
  if (!file_exists(config)) {
    fail_input("{} has no config.json; give the folder that holds the model's config and weights",
               folder);
  }
  ModelSource source{.config = override_config(read_file(config), config, override_args),
                     .generation_config = file_exists(generation) ? read_file(generation) : ""};
  const std::string modelopt = folder + "/hf_quant_config.json";
  const Config overrides(override_config("{}", "", override_args), "the overrides");
  if (file_exists(modelopt) && std::ranges::count(overrides.keys(), "quantization_config") == 0) {
    source.modelopt_config = override_config(read_file(modelopt), modelopt, "");
  }
  return source;
}

Model::Model(const ModelSource& source)
    : architecture_(std::make_shared<const Architecture>(read_architecture(source))) {}

const ModelFacts& Model::facts() const {
  return architecture_->facts;
}

Shard Model::build(const Layout& layout, RankId rank, const ExpertPlacement& placement) const {
  check_layout(layout, facts());
  LOCKSTEP_CHECK(rank.valid() && rank.value < layout.world_size());
  ShardBuilder builder(*architecture_, layout, rank, placement);
  architecture_->build(builder);
  builder.end_weights();
  if (layout.balancing.interval > 0) build_move_pass(builder);
  return builder.take();
}

Shard Model::build_whole() const {
  return build({.stage_layers = {{0, facts().layers}}}, {0});
}

}  // namespace lockstep
