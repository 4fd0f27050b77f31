// Quantised checkpoints: what their configs say, and what becomes of their tensors.
#include <gtest/gtest.h>

#include <array>
#include <set>

#include "base/file.h"
#include "model/checkpoint.h"
#include "model/support.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

// How a lone rank holds the weights of a module.
std::string held_as(const Model& model, const std::string& module) {
  const Shard shard = model.build_whole();
  for (const WeightSlice& slice : shard.weights.slices()) {
    if (slice.tensor == fmt::format("model.layers.{}.weight", module)) {
      return describe(shard.program[slice.to.buffer].format);
    }
  }
  return "no such tensor";
}

Model with_quantization(const std::string& config) {
  return small_model("formats/kimi_int4", fmt::format(R"({{"quantization_config": {}}})", config));
}

std::string with_weights(std::string_view weights) {
  return fmt::format(R"({{"quant_method": "compressed-tensors",
      "config_groups": {{"g": {{"targets": ["Linear"], "weights": {{{}}}}}}}}})",
                     weights);
}

TEST(Formats, StayAsPublishedButWhereTheConfigOrAnOpSaysOtherwise) {
  for (const auto& [name, module, format] : std::initializer_list<std::array<const char*, 3>>{
           {"kimi_int4", "1.mlp.experts.3.up_proj", "INT4 in groups of 32"},
           {"kimi_int4", "1.mlp.shared_experts.up_proj", "no quantisation"},
           {"kimi_int4", "0.mlp.down_proj", "no quantisation"},
           {"glm_nvfp4", "3.mlp.experts.0.down_proj", "NVFP4"},
           {"glm_nvfp4", "3.self_attn.indexer.wq_b", "no quantisation"},
           {"glm_nvfp4", "4.self_attn.indexer.wq_b", "no such tensor"},
           {"deepseek_nvfp4", "2.self_attn.o_proj", "NVFP4"},
           {"deepseek_nvfp4", "2.self_attn.q_b_proj", "no quantisation"},
           {"deepseek_mxfp4", "1.mlp.experts.1.gate_proj", "MXFP4"},
           {"deepseek_mxfp4", "1.mlp.shared_experts.gate_proj", "FP8"},
           {"awq", "0.mlp.gate_proj", "INT4 in groups of 64 with zero points"},
           {"awq", "0.self_attn.q_a_proj", "no quantisation"},
           {"awq", "0.self_attn.kv_b_proj", "no quantisation"},
           {"compressed_mixed", "0.self_attn.q_a_proj", "FP8 with a scale for each row"},
           {"compressed_mixed", "1.mlp.experts.0.up_proj", "NVFP4"},
           {"compressed_mixed", "2.mlp.experts.0.up_proj", "MXFP4"},
           {"compressed_mixed", "2.self_attn.o_proj", "INT4 in groups of 32 with zero points"}}) {
    EXPECT_EQ(held_as(small_model(std::string("formats/") + name), module), format)
        << name << " " << module;
  }
}

// compressed-tensors' MXFP4 has the same tensors, but was made for activations of 16 bits.
TEST(Formats, OnlyDeepSeeksMxfp4TakesActivationsInFp8) {
  const auto input_of = [](const Model& model) {
    const Program program = model.build_whole().program;
    const auto is_mxfp4 = [](const Buffer& buffer) { return describe(buffer.format) == "MXFP4"; };
    const auto found = std::ranges::find_if(program.buffers, is_mxfp4);
    return program.buffers.at(found - program.buffers.begin()).format.input_element;
  };
  const Model v4 = small_model("v4/published");
  EXPECT_EQ(input_of(v4), Element::kE4M3);
  EXPECT_EQ(v4.facts().fp8_experts, ScaleFormat::kPowerOfTwo);
  const Model weights_only = small_model("formats/compressed_mixed");
  EXPECT_EQ(input_of(weights_only), Element::kPlain);
  EXPECT_EQ(weights_only.facts().fp8_experts, std::nullopt);
}

TEST(Formats, Nvfp4HasFp4InputsOnlyWhereTheConfigAsks) {
  const auto asks = [](const std::string& config) {
    return std::ranges::any_of(with_quantization(config).build_whole().program.buffers,
                               [](const Buffer& buffer) { return buffer.format.has_fp4_inputs(); });
  };
  const auto with_group = [](const char* method, const char* inputs, int group = 16) {
    return fmt::format(
        R"({{{}, "config_groups": {{"g": {{"targets": ["Linear"], "input_activations": {},
        "weights": {{"type": "float", "num_bits": 4, "group_size": {}}}}}}}}})",
        method, inputs, group);
  };
  constexpr const char* kCompressed = R"("quant_method": "compressed-tensors")";
  constexpr const char* kFp4 = R"({"type": "float", "num_bits": 4, "group_size": 16})";
  for (const char* method : {kCompressed, R"("quant_algo": "NVFP4")"}) {
    EXPECT_TRUE(asks(with_group(method, kFp4))) << method;
    EXPECT_FALSE(asks(with_group(method, "null"))) << method;
    EXPECT_FALSE(asks(with_group(method, R"({"type": "float", "num_bits": 8})"))) << method;
  }
  EXPECT_FALSE(asks(with_group(kCompressed, kFp4, 32)));
  for (const std::string algorithm : {"NVFP4", "W4A16_NVFP4"}) {
    EXPECT_EQ(asks(fmt::format(R"({{"quant_algo": "{}"}})", algorithm)), algorithm == "NVFP4");
    EXPECT_EQ(asks(fmt::format(R"({{"quant_method": "fp8", "weight_block_size": [128, 128],
        "moe_quant_algo": "NVFP4", "quantized_layers": {{"experts": {{"quant_algo": "{}"}}}}}})",
                               algorithm)),
              algorithm == "NVFP4");
  }
}

// Keeps what follows each tensor scale.
struct InputScales : WeightSink {
  explicit InputScales(const ModelSource& source, const Checkpoint& checkpoint)
      : shard(Model(source).build_whole()) {
    Progress progress;
    checkpoint.load(shard, *this, progress);
  }

  void write(const Block& block, const void* data) override {
    if (!shard.program[block.buffer].name.ends_with(".tensor_scales") || block.cols < 2) return;
    const std::scoped_lock lock(mutex);
    for (int64_t row = 0; row < block.rows; ++row)
      values.insert(static_cast<const float*>(data)[2 * row + 1]);
  }
  void fill_random(const Block& /*block*/, const RandomValues& /*values*/) override {}

  Shard shard;
  std::mutex mutex;
  std::set<float> values;
};

TEST(Formats, InputScalesAreLoadedAndWithoutThemNvfp4IsForWeightsOnly) {
  const TemporaryFolder folder;
  folder.copy_from(small_folder("formats/deepseek_nvfp4"));
  ModelSource source = read_model_source(folder.path());
  const Checkpoint published(folder.path());
  EXPECT_FALSE(published.lacks_input_scales());
  EXPECT_EQ(InputScales(source, published).values, std::set{0.01F});  // As make_formats.py has it.

  std::string file = read_file(folder / "model.safetensors");
  constexpr float kWritten = 0.01F;
  file.replace(file.find(std::string_view(reinterpret_cast<const char*>(&kWritten), 4)), 4, 4,
               '\0');
  folder.write("model.safetensors", file);
  EXPECT_EQ(InputScales(source, Checkpoint(folder.path())).values, (std::set{0.01F, 1.0F}));

  file[file.find("input_scale")] = 'x';
  folder.write("model.safetensors", file);
  const Checkpoint lacking(folder.path());
  source.lacks_input_scales = lacking.lacks_input_scales();
  EXPECT_TRUE(InputScales(source, lacking).values.empty());
}

TEST(Formats, ListsOfModulesMayUseThePrefixOfAModelThatSeesImages) {
  for (const char* pattern : {"language_model.layers.1.mlp*", "language_model.model.layers.1.mlp",
                              "model.language_model.layers.1.*"}) {
    const Model model = with_quantization(fmt::format(
        R"({{"quant_method": "ModelOpt", "quant_algo": "nvfp4", "ignore": ["{}"]}})", pattern));
    EXPECT_EQ(held_as(model, "1.mlp.experts.0.up_proj"), "no quantisation") << pattern;
    EXPECT_EQ(held_as(model, "2.mlp.experts.0.up_proj"), "NVFP4") << pattern;
  }
}

// Each list leaves the first module alone and not the second, by the rule of transformers (fp8),
// AutoAWQ, SGLang (ModelOpt) or compressed-tensors.
TEST(Formats, ListsOfModulesMeanWhatTheirExportersDo) {
  constexpr const char* kFp8 = R"("quant_method": "fp8", "weight_block_size": [128, 128],
      "fmt": "float8_e4m3fn", "ignored_layers": [], "modules_to_not_convert")";
  constexpr const char* kAwq =
      R"("quant_method": "awq", "bits": 4, "group_size": 32, "modules_to_not_convert")";
  constexpr const char* kModelOpt = R"("quant_algo": "W4A16_NVFP4", "exclude_modules")";
  constexpr const char* kCompressed = R"("quant_method": "compressed-tensors", "config_groups":
      {"g": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}}, "ignore")";
  for (const auto& [keys, entry, left, other] : std::initializer_list<std::array<const char*, 4>>{
           {kFp8, "model.layers.0.", "0.mlp.down_proj", "1.mlp.experts.0.down_proj"},
           {kFp8, "model.layers.*.self_attn", "1.self_attn.o_proj", "0.mlp.down_proj"},
           {kAwq, "model.layers.0.", "0.mlp.down_proj", "1.mlp.experts.0.down_proj"},
           {kAwq, ".self_attn.", "1.self_attn.o_proj", "0.mlp.down_proj"},
           {kAwq, "shared_expert", "1.mlp.shared_experts.up_proj", "1.mlp.experts.0.up_proj"},
           {kModelOpt, "*shared_experts", "1.mlp.shared_experts.up_proj", "0.mlp.up_proj"},
           {kCompressed, "re:model.language_model.layers.0", "0.mlp.up_proj", "1.self_attn.o_proj"},
           {kCompressed, "re:(?!.*model.layers.1)", "0.mlp.up_proj", "1.self_attn.o_proj"}}) {
    const Model model = with_quantization(fmt::format(R"({{{}: ["{}"]}})", keys, entry));
    EXPECT_EQ(held_as(model, left), "no quantisation") << entry;
    EXPECT_NE(held_as(model, other), "no quantisation") << entry;
  }
}

TEST(Formats, V4sListsMayUseDeepSeeksWords) {
  for (const auto& [target, module] : std::initializer_list<std::array<const char*, 2>>{
           {"re:.*ffn.experts.[0-9]+.(w1|w2|w3)$", "1.mlp.experts.0.up_proj"},
           {"re:.*ffn.*(gate|up|down)_proj$", "1.mlp.experts.0.down_proj"},
           {"re:model.*self_attn.(wo_a|wo_b)$", "1.self_attn.o_b_proj"},
           {"re:layers.1.attn.indexer.wq_b$", "1.self_attn.compressor.indexer.q_b_proj"}}) {
    const Model model = small_model("v4/published", fmt::format(R"({{"quantization_config": {{
        "quant_method": "compressed-tensors", "config_groups": {{"g": {{"targets": ["{}"],
        "weights": {{"type": "float", "num_bits": 8}}}}}}}}}})",
                                                                target));
    EXPECT_EQ(held_as(model, module), "FP8") << target;
    EXPECT_EQ(held_as(model, "1.self_attn.q_b_proj"), "no quantisation") << target;
  }
}

TEST(Formats, TheOuterConfigBeatsAStaleOneOfTheTextModel) {
  const TemporaryFolder folder;
  const std::string kimi = read_file(small_folder("formats/kimi_int4") + "/config.json");
  folder.write("config.json",
               R"({"quantization_config": {"quant_algo": "NVFP4"},)" + kimi.substr(1));
  EXPECT_EQ(held_as(Model(read_model_source(folder.path())), "1.mlp.experts.0.up_proj"), "NVFP4");
}

TEST(Formats, ThatLockstepLacksAreRefusedByName) {
  const std::string int4 = R"("type": "int", "num_bits": 4, "strategy": "group", )";
  const std::string mixed =
      R"({"quant_method": "fp8", "weight_block_size": [128, 128], "moe_quant_algo": )";
  for (const auto& [config, message] : std::initializer_list<std::pair<std::string, const char*>>{
           {R"({"quant_method": "mxfp4"})", "modelopt (NVFP4), compressed-tensors"},
           {R"({"quant_algo": "MIXED_PRECISION"})", "quant_algo is \"MIXED_PRECISION\""},
           {mixed + R"("MXFP8"})", "moe_quant_algo is \"MXFP8\""},
           {mixed + R"("NVFP4"})", "quantized_layers is not set"},
           {mixed + R"("NVFP4", "quantized_layers": {"experts": {"quant_algo": "FP8"}}})",
            "quantized_layers.experts.quant_algo is \"FP8\""},
           {R"({"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"})", "only to FP8"},
           {R"({"quant_method": "awq", "bits": 8})", "bits is 8"},
           {R"({"quant_method": "awq", "bits": 4, "version": "gemv"})", "version is \"gemv\""},
           {R"({"quant_method": "awq", "bits": 4, "group_size": -1})", "32, 64 or 128"},
           {R"({"quant_method": "compressed-tensors", "ignore": ["re:("]})", "not a regular"},
           {R"({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}})",
            "transform_config"},
           {with_weights(R"("type": "int", "num_bits": 8)"), "g.weights.num_bits is 8"},
           {with_weights(R"("type": "int", "num_bits": 4, "strategy": "channel")"), "channel"},
           {with_weights(int4 + R"("group_size": 32, "actorder": "group")"), "actorder"}}) {
    EXPECT_TRUE(fails_with([&] { with_quantization(config); }, {message})) << config;
  }
}

TEST(Formats, TheFlagMustNameTheCheckpointsMethod) {
  ModelSource source = read_model_source(small_folder("formats/deepseek_nvfp4"));
  source.quantization_flag = "modelopt_fp4";
  EXPECT_TRUE(Model(source).facts().fp8_cache);
  for (const char* flag : {"awq", "fp8"}) {
    source.quantization_flag = flag;
    EXPECT_TRUE(fails_with([&] { Model{source}; }, {flag, "quantised by modelopt"}));
  }
}

TEST(Formats, TensorsThatContradictTheConfigAreNamed) {
  const Checkpoint checkpoint(small_folder("formats/kimi_int4"));
  const auto checking = [&](const char* config) {
    return [&, config] { checkpoint.check(with_quantization(config)); };
  };
  EXPECT_NO_THROW(checking("null")());
  EXPECT_TRUE(fails_with(checking(R"({"quant_algo": "NVFP4"})"),
                         {"language_model.model.layers.0.self_attn.q_a_proj.weight", "is BF16"}));
  EXPECT_TRUE(fails_with(
      checking(R"({"quant_algo": "NVFP4", "ignore": ["*attn*", "*shared*", "model.layers.0*"]})"),
      {"gate_proj.weight_packed", "is INT4 in groups of 32", "declares NVFP4"}));
  EXPECT_TRUE(fails_with(
      [&] {
        checkpoint.check(small_model("formats/kimi_int4", R"({"moe_intermediate_size": 64})"));
      },
      {"has the shape [96, "}));
}

TEST(Formats, GlmsLayersMustBeDescribed) {
  for (const auto& [overrides, message] :
       std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"indexer_types": ["full"]})", "for each of 5 layers"},
           {R"({"indexer_types": null, "index_topk_pattern": "FSSXS"})", "must say F or S"},
           {R"({"indexer_types": null, "index_topk_pattern": "SFSFS"})", "layer 0"},
           {R"({"mlp_layer_types": ["dense"]})", "mlp_layer_types"}}) {
    EXPECT_TRUE(fails_with([&] { small_model("formats/glm_nvfp4", overrides); }, {message}));
  }
}

}  // namespace
}  // namespace lockstep::test
