#include <gtest/gtest.h>

#include <ranges>

#include <filesystem>
#include <numeric>
#include <set>

#include "base/file.h"
#include "model/config.h"
#include "model/support.h"
#include "program/cost.h"
#include "program/verifier.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

template <class Body>
Body first_op(const Shard& shard) {
  for (const Op& op : shard.program.ops) {
    if (const auto* body = std::get_if<Body>(&op.body)) return *body;
  }
  ADD_FAILURE() << "no such op";
  return {};
}

std::vector<float> frequencies_of(const Model& model) {
  return model.build_whole().weights.computed.at(0).values;
}

TEST(Config, RefusesBadValuesAndMissingFeaturesByName) {
  struct Case {
    const char* model;
    const char* overrides;
    const char* message;
  };
  for (const Case& bad : std::initializer_list<Case>{
           {"llama", R"({"architectures": ["MambaForCausalLM"]})", "MambaForCausalLM"},
           {"llama", R"({"model_type": "mistral"})", "\"mistral\"; lockstep runs"},
           {"llama", R"({"attention_bias": true})", "attention_bias is true"},
           {"llama", R"({"mlp_bias": true})", "mlp_bias is true"},
           {"llama", R"({"hidden_act": "gelu"})", "hidden_act is \"gelu\""},
           {"llama", R"({"sliding_window": 128})", "sliding_window is 128"},
           {"llama", R"({"quantization_config": {"quant_method": "gptq"}})", "gptq"},
           {"llama", R"({"rope_scaling": {"type": "dynamic"}})", "rope_scaling.type is \"dynamic"},
           {"llama", R"({"rope_scaling": {"type": "yarn"}})", "lacks rope_scaling.factor"},
           {"llama", R"({"rope_scaling": {"factor": 2}})", "rope_scaling.rope_type is not set"},
           {"llama", R"({"rope_scaling": 2})", "rope_scaling is 2"},
           {"llama", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor is 0.5"},
           {"llama", R"({"hidden_size": null})", "lacks hidden_size"},
           {"llama", R"({"hidden_size": "72"})", "hidden_size is \"72\""},
           {"llama", R"({"hidden_size": 72.5})", "hidden_size is 72.5"},
           {"llama", R"({"hidden_size": 4})", "heads of 0 values"},
           {"llama", R"({"num_hidden_layers": 0})", "num_hidden_layers is 0"},
           {"llama", R"({"vocab_size": 99999999999})", "vocab_size is 99999999999"},
           {"llama", R"({"num_key_value_heads": 2})", "must divide num_attention_heads"},
           {"llama", R"({"head_dim": 7})", "head_dim is 7"},
           {"llama", R"({"tie_word_embeddings": 1})", "true or false"},
           {"llama", R"({"eos_token_id": ["</s>"]})", "eos_token_id"},
           {"llama", R"({"torch_dtype": "int8"})", "torch_dtype is \"int8\""},
           {"llama", "[1]", "--json-model-override-args must be a JSON object"},
           {"llama", "{'a': 1}", "--json-model-override-args is not valid JSON"},
           {"qwen3", R"({"use_sliding_window": true})", "use_sliding_window is true"},
           {"qwen3", R"({"layer_types": ["sliding_attention"]})", "sliding_attention"},
           {"deepseek_v2", R"({"num_experts_per_tok": 21})", "n_routed_experts is only 20"},
           {"deepseek_v2", R"({"n_group": 3})", "n_group is 3"},
           {"deepseek_v2", R"({"topk_group": 6})", "topk_group is 6"},
           {"deepseek_v2", R"({"num_experts_per_tok": 9})", "leaves fewer experts"},
           {"deepseek_v2", R"({"scoring_func": "sigmoid"})", "scoring_func"},
           {"deepseek_v2", R"({"norm_topk_prob": true})", "norm_topk_prob is true"},
           {"deepseek_v2", R"({"moe_layer_freq": 2})", "moe_layer_freq is 2"},
           {"deepseek_v3", R"({"quantization_config": {"quant_method": "fp8"}})",
            "weight_block_size is not set"},
           {"deepseek_v32", R"({"q_lora_rank": null})", "q_lora_rank is not set"},
           {"deepseek_v32", R"({"index_head_dim": 8})", "index_head_dim is 8"},
           {"deepseek_v32", R"({"index_topk": 0})", "index_topk is 0"},
           {"deepseek_v32", R"({"layer_types": ["sliding_attention"]})", "layer_types is"},
           {"deepseek_v3", R"({"index_topk": 8})", "make it deepseek_v32"},
           {"deepseek_v3", R"({"n_routed_experts": 16, "num_experts": 8})", "num_experts is 8"},
           {"llama", R"({"is_causal": false})", "is_causal is false"},
           {"llama", R"({"attention_chunk_size": 8})", "attention_chunk_size is 8"},
           {"llama", R"({"per_layer_config": {"0": {}}})", "per_layer_config is"},
           {"qwen3", R"({"rope_parameters": {"full_attention": {}}})", "full_attention is"},
           {"v4/plain", R"({"index_topk_freq": 4})", "index_topk_freq is 4"},
           {"deepseek_v3", R"({"topk_method": "greedy"})", "topk_method is \"greedy\""},
           {"deepseek_v3", R"({"n_group": 16})", "groups of at least 2"}}) {
    EXPECT_TRUE(fails_with([&] { small_model(bad.model, bad.overrides); }, {bad.message}))
        << bad.overrides;
  }
}

TEST(Config, NamesAMissingOrBrokenFile) {
  const TemporaryFolder folder;
  const auto read = [&] { Model(read_model_source(folder.path())).facts(); };
  EXPECT_TRUE(fails_with(read, {folder.path(), "has no config.json"}));
  folder.write("config.json", "{");
  EXPECT_TRUE(fails_with(read, {folder / "config.json", "not valid JSON"}));
  folder.copy_from(small_folder("llama"));
  folder.write("generation_config.json", R"({"top_p": 1.5})");
  EXPECT_TRUE(fails_with(read, {"generation_config.json: top_p is 1.5"}));
}

TEST(Config, JoinsBothFilesAndSurvivesTheWire) {
  ModelSource source = read_model_source(small_folder("llama"), R"({"num_hidden_layers": 5})");
  source.generation_config = R"({"eos_token_id": [7, 1, 250], "temperature": 0.5, "top_k": -1})";
  source.stored_dtype = DType::kF16;
  const ModelFacts facts = Model(wire::decode<ModelSource>(wire::encode(source))).facts();
  EXPECT_EQ(facts.layers, 5);
  EXPECT_EQ(facts.end_tokens, (std::vector<Token>{1, 7}));
  EXPECT_EQ(facts.matrix_dtype, DType::kF16);
  EXPECT_EQ(facts.sampling.temperature, 0.5F);
  EXPECT_EQ(facts.sampling.top_k, 0);
  EXPECT_FALSE(facts.sampling.top_p);
}

TEST(Config, AnOverrideInEitherSpellingBeatsTheFile) {
  // This file is in the new spelling: linear scaling by 2, a base of 1000, and 8 pairs.
  const auto second = [](const char* overrides) {
    return frequencies_of(small_model("qwen3_moe", overrides))[1];
  };
  EXPECT_NEAR(second(""), 0.421697 / 2, 1e-6);
  EXPECT_NEAR(second(R"({"rope_theta": 256})"), 0.5 / 2, 1e-6);
  EXPECT_NEAR(second(R"({"rope_scaling": null})"), 0.421697, 1e-6);
  EXPECT_NEAR(second(R"({"rope_scaling": {"type": "linear", "factor": 4}})"), 0.421697 / 4, 1e-6);
  EXPECT_EQ(small_model("qwen3_moe", R"({"torch_dtype": "float32"})").facts().matrix_dtype,
            DType::kF32);
  EXPECT_NEAR(frequencies_of(small_model("llama", R"({"rope_parameters": {"rope_theta": 16}})"))[1],
              0.5, 1e-6);
}

TEST(Config, AnOverrideOfAnAliasBeatsTheFile) {
  EXPECT_EQ(small_model("qwen3_moe", R"({"num_experts": 24})").facts().experts, 24);
  EXPECT_EQ(small_model("deepseek_v3", R"({"num_local_experts": 8})").facts().experts, 8);
  EXPECT_FALSE(small_model("mtp/sparse", R"({"num_mtp_layers": 0})").facts().has_draft_layer);
  const auto expert_width = [](const char* model) {
    const Shard shard = small_model(model, R"({"intermediate_size": 40})").build_whole();
    return shard.weights.of_experts.at(0).first.rows.size();
  };
  EXPECT_EQ(expert_width("v4/plain"), 40);
  EXPECT_EQ(expert_width("deepseek_v3"), 12);  // There it is the dense layers' width.
}

// These are the defaults of transformers' config classes.
TEST(Config, AnAbsentSizeTakesItsFamilysDefault) {
  struct Case {
    const char* model;
    const char* key;
    const char* projection;
    int64_t rows;
  };
  for (const auto& [name, key, projection, rows] :
       {Case{"deepseek_v3", "q_lora_rank", "q_a_proj", 1536},
        Case{"formats/glm_nvfp4", "q_lora_rank", "q_a_proj", 2048},
        Case{"qwen3", "num_key_value_heads", "k_proj", 32 * 16},
        Case{"qwen3_moe", "num_key_value_heads", "k_proj", 4 * 16}}) {
    ModelSource source =
        read_model_source(small_folder(name), R"({"num_attention_heads": 64, "head_dim": 16})");
    source.config.insert(source.config.find(key), "not_");
    const std::vector<WeightSlice> slices = Model(source).build_whole().weights.slices();
    const std::string tensor = fmt::format("model.layers.0.self_attn.{}.weight", projection);
    const auto slice = std::ranges::find(slices, tensor, &WeightSlice::tensor);
    ASSERT_NE(slice, slices.end()) << name;
    EXPECT_EQ(slice->shape.front(), rows) << name;
  }
}

TEST(Config, GlmHasItsOwnDefaultEpsilon) {
  const Model model = small_model("formats/glm_nvfp4", R"({"rms_norm_eps": null})");
  EXPECT_EQ(first_op<op::AddNorm>(model.build_whole()).epsilon, 1e-5F);
}

class PublishedConfig : public ::testing::Test {
 protected:
  void SetUp() override {
    if (root_.empty()) GTEST_SKIP() << "LOCKSTEP_MODEL_FILES is not set";
  }
  Model open(const std::string& name, std::string_view overrides = {}) const {
    return Model(read_model_source(root_ + "/" + name, overrides));
  }

  const std::string root_ = environment("LOCKSTEP_MODEL_FILES");
};

TEST_F(PublishedConfig, V2LiteHasExactlyTheTensorsOfItsIndex) {
  const Config index(read_file(root_ + "/DeepSeek-V2-Lite/model.safetensors.index.json"), "index");
  const Config listed = index.object("weight_map");
  std::set<std::string> names;
  int64_t bytes = 0;
  for (const WeightSlice& slice : open("DeepSeek-V2-Lite").build_whole().weights.slices()) {
    EXPECT_TRUE(listed.has(slice.tensor)) << slice.tensor;
    names.insert(slice.tensor);
    bytes += 2 * slice.rows.size() * slice.cols.size();
  }
  EXPECT_EQ(names.size(), 5291);
  EXPECT_EQ(bytes, index.object("metadata").integers("total_size").at(0));
}

TEST_F(PublishedConfig, V2LiteHasItsPublishedConstants) {
  const Model model = open("DeepSeek-V2-Lite");
  EXPECT_EQ(model.facts().end_tokens, std::vector<Token>{100001});
  EXPECT_EQ(model.facts().sampling.temperature, 0.3);
  EXPECT_EQ(model.facts().context_length, 163840);

  const auto attention = first_op<op::MlaAttention>(model.build_whole());
  EXPECT_NEAR(attention.softmax_scale, 0.114721, 1e-6);
  EXPECT_EQ(attention.rope.scale, 1);
  const std::vector<float> scaled = frequencies_of(model);
  const std::vector<float> plain =
      frequencies_of(open("DeepSeek-V2-Lite", R"({"rope_scaling": null})"));
  EXPECT_EQ(scaled[10], plain[10]);
  EXPECT_LT(scaled[11], plain[11]);
  EXPECT_GT(scaled[22], plain[22] / 39);
  EXPECT_FLOAT_EQ(scaled[23], plain[23] / 40);

  Layout layout = layout_of(model, {.lane_width = 16});
  layout.cache_dtype = DType::kBF16;
  const Shard shard = model.build(layout, {15});
  EXPECT_EQ(shard.program.cache_bytes_per_token(), 31104);
  EXPECT_EQ(shard.program[first_op<op::Mlp>(shard).weights.down].cols, 688);
  EXPECT_EQ(shard.program[first_op<op::Experts>(shard).routed.down].cols, 88);
}

TEST_F(PublishedConfig, LargerModelsHaveTheirPublishedSizes) {
  const auto billions = [](const Model& model) {
    double values = 0;
    for (const WeightSlice& slice : model.build_whole().weights.slices()) {
      values += static_cast<double>(slice.rows.size() * slice.cols.size());
    }
    return values / 1e9;
  };
  EXPECT_NEAR(billions(open("DeepSeek-V2")), 236, 0.5);
  EXPECT_NEAR(billions(open("DeepSeek-V3")), 671, 0.5);
  EXPECT_NEAR(billions(open("DeepSeek-V4-Flash")), 284, 0.5);
  EXPECT_NEAR(billions(open("Qwen3-30B-A3B")), 30.5, 0.05);
  EXPECT_EQ(open("Kimi-K2").facts().end_tokens, (std::vector<Token>{163585, 163586}));
}

std::vector<Program> verified_programs(const Model& model, const Layout& layout) {
  std::vector<Program> programs;
  for (RankId rank{0}; rank.value < layout.world_size(); ++rank.value) {
    programs.push_back(model.build(layout, rank).program);
  }
  const std::optional<Violation> violation = verify(layout, programs);
  EXPECT_FALSE(violation) << violation->message;
  return programs;
}

TEST_F(PublishedConfig, EachBuildsAndVerifies) {
  EXPECT_TRUE(fails_with([&] { open("Kimi-K3"); }, {"\"kimi_k3\"; lockstep runs", "kimi_k25"}));
  EXPECT_TRUE(fails_with([&] { open("MiniMax-M2.7"); }, {"unknown architecture", "minimax_m2"}));
  for (const char* name :
       {"DeepSeek-V2-Lite", "DeepSeek-V2", "DeepSeek-V3", "DeepSeek-R1", "DeepSeek-V3.2", "Kimi-K2",
        "Qwen3-30B-A3B", "DeepSeek-V3.1-NVFP4", "GLM-5.2-FP8", "GLM-5.2-NVFP4", "Kimi-K2.5",
        "DeepSeek-V4-Flash", "DeepSeek-V4-Flash-FP8", "DeepSeek-V4-Pro"}) {
    SCOPED_TRACE(name);
    const Model model = open(name, R"({"num_hidden_layers": 5})");
    verified_programs(model, layout_of(model, {.lane_width = 32}));
    Layout wide = layout_of(model, {.lanes = 32, .lane_width = 2, .expert_sets = 64, .stages = 2});
    verified_programs(model, wide);
    wide.exchange = ExchangeForm::kCounted;
    verified_programs(model, wide);
  }
}

TEST_F(PublishedConfig, V3On32RanksKeepsWholeBlocksAndAnEvenLoad) {
  const Model model = open("DeepSeek-V3");
  Layout layout = layout_of(model, {.lane_width = 32});
  layout.device = Device::kCuda;
  for (const Program& program : verified_programs(model, layout)) {
    EXPECT_NEAR(static_cast<double>(program.bytes_in(Storage::kWeight)), 671e9 / 32, 2e9);
    for (const Buffer& buffer : program.buffers) {
      if (buffer.dtype != DType::kF8E4M3) continue;
      ASSERT_TRUE(buffer.format.block_rows == 128 && buffer.format.block_cols == 128)
          << buffer.name;
    }
  }
}

TEST_F(PublishedConfig, UnderTensorParallelismNoTwoNodesOfGpusReadOneExpert) {
  const Model model = open("DeepSeek-V3", R"({"num_hidden_layers": 4})");
  for (const int nodes : {2, 4}) {
    Layout layout = layout_of(model, {.lane_width = 8 * nodes});
    layout.device = Device::kCuda;
    layout.nodes = nodes;
    for (const Program& program : verified_programs(model, layout)) {
      const Shard shard = model.build(layout, program.rank);
      ASSERT_EQ(shard.weights.of_experts.size(), 3);
      for (const ExpertSlices& slices : shard.weights.of_experts) {
        const Range expected = split(256, nodes, layout.node_of(program.rank));
        EXPECT_TRUE(
            std::ranges::equal(slices.experts, std::views::iota(expected.begin, expected.end)));
        EXPECT_EQ(slices.first.rows.size() * slices.first.cols.size(), 7168 * 2048 / 8);
      }
    }
  }
}

TEST_F(PublishedConfig, Glm52CachesKeysOnlyWhereItHasAnIndexer) {
  for (const char* overrides : {"", R"({"indexer_types": null})"}) {
    const Model model = open("GLM-5.2", overrides);
    Layout layout = layout_of(model, {});
    layout.cache_dtype = DType::kF8E4M3;
    EXPECT_EQ(model.build(layout, {0}).program.cache_bytes_per_token(), 78 * 656 + 21 * 132);
  }
}

TEST_F(PublishedConfig, AnOverrideOfGlm52sIndexersBeatsItsList) {
  const Model model = open("GLM-5.2", R"({"num_hidden_layers": 4, "index_topk_pattern": "FSSS"})");
  Layout layout = layout_of(model, {});
  layout.cache_dtype = DType::kF8E4M3;
  EXPECT_EQ(model.build(layout, {0}).program.cache_bytes_per_token(), 4 * 656 + 132);
}

TEST_F(PublishedConfig, V32ReadsAllIndexKeysButOnlySelectedLatents) {
  const Model model = open("DeepSeek-V3.2", R"({"num_hidden_layers": 1})");
  Layout layout = layout_of(model, {});
  // In FP8 the sizes are those of FlashMLA's and DeepGEMM's entries.
  for (const auto& [cache, latent, key] :
       {std::tuple{DType::kF8E4M3, 656, 132}, {DType::kBF16, 1152, 256}}) {
    layout.cache_dtype = cache;
    const Program program = model.build(layout, {0}).program;
    EXPECT_EQ(program.cache_bytes_per_token(), latent + key);
    const auto bytes = [&](int64_t context) {
      const std::vector<int64_t> each = bytes_to_read(layout, program, 0, context, {}, 3);
      return std::accumulate(each.begin(), each.end(), int64_t{0});
    };
    EXPECT_EQ(bytes(100'000) - bytes(0), 100'000 * key + 3 * 2048 * latent);
  }
}

// The sizes are those of SGLang's planes, whose scales take one byte and not four.
TEST_F(PublishedConfig, V4CachesAboutWhatItsDesignNeeds) {
  for (const auto& [name, bf16, fp8] :
       {std::tuple{"DeepSeek-V4-Flash", 6880, 3850.0}, {"DeepSeek-V4-Pro", 9848, 5511.0}}) {
    const Model model = open(name);
    Layout layout = layout_of(model, {.lane_width = 8});
    layout.cache_dtype = DType::kBF16;
    EXPECT_EQ(model.build(layout, {0}).program.cache_bytes_per_token(), bf16);
    layout.cache_dtype = DType::kF8E4M3;
    EXPECT_NEAR(model.build(layout, {0}).program.cache_bytes_per_token(), fp8, 0.03 * fp8);
    EXPECT_EQ(model.facts().windows, (std::vector<WindowGroup>{{16, 128}, {4, 8}}));
    EXPECT_EQ(model.facts().cuda_page_size, 256);
  }
}

// Its first layers have ratios of 0, 0, 4 and 128.
TEST_F(PublishedConfig, V4ReadsWindowsAllIndexKeysAndOnlySelectedEntries) {
  const Model model = open("DeepSeek-V4-Flash", R"({"num_hidden_layers": 4})");
  Layout layout = layout_of(model, {});
  layout.cache_dtype = DType::kBF16;
  const Program program = model.build(layout, {0}).program;
  const auto bytes = [&](int64_t context) {
    const std::vector<int64_t> each = bytes_to_read(layout, program, 0, context, {}, 3);
    return std::accumulate(each.begin(), each.end(), int64_t{0});
  };
  EXPECT_EQ(bytes(128'000) - bytes(0), (4 * 3 * 128 + 3 * 512 + 1000) * 1024 + 32'000 * 256);
}

}  // namespace
}  // namespace lockstep::test
