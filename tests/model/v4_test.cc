// DeepSeek-V4's configs and checkpoints. forward_test.cc has its arithmetic.
#include <gtest/gtest.h>

#include <cstring>
#include <set>

#include "base/file.h"
#include "model/checkpoint.h"
#include "model/expert_ids.h"
#include "model/support.h"
#include "model/tensor_names.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

TEST(V4, RefusesWhatItCannotRunByName) {
  for (const auto& [overrides, message] :
       std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"model_type": "deepseek_v41"})", "does not run DeepSeek-V4.1"},
           {R"({"compress_ratios": [0, 4]})", "an entry for each of the 3 layers"},
           {R"({"compress_ratios": [0, 2, 1]})", "each must be 0, 4 or 128"},
           {R"({"layer_types": ["full_attention"]})", "each must be sliding_attention"},
           {R"({"mlp_layer_types": ["moe", "moe", "dense"]})", "each must be hash_moe or moe"},
           {R"({"o_groups": 3})", "must divide num_attention_heads"},
           {R"({"qk_rope_head_dim": 32})", "qk_rope_head_dim is 32"},
           {R"({"index_head_dim": 4})", "index_head_dim is 4"},
           {R"({"num_key_value_heads": 2})", "num_key_value_heads is 2"},
           {R"({"n_shared_experts": 2})", "n_shared_experts is 2"},
           {R"({"norm_topk_prob": false})", "norm_topk_prob is false"},
           {R"({"n_routed_experts": 4, "num_local_experts": 2})", "num_local_experts is 2"},
           {R"({"rope_parameters": {"compress": {}}})", "rope_parameters.main is not set"},
           {R"({"rope_parameters": {"main": {"partial_rotary_factor": 0.5}, "compress": {}}})",
            "it must rotate 16 values, as main does"},
           {R"({"rope_parameters": {"main": {}, "compress": {}},
                "original_max_position_embeddings": 40})",
            "original_max_position_embeddings is 40"},
           {R"({"scoring_func": "sigmoid"})", "only \"sqrtsoftplus\""}}) {
    const char* changes = overrides;
    EXPECT_TRUE(fails_with([&] { small_model("v4/published", changes); }, {message}));
  }
}

std::vector<op::CompressedAttention> attentions_of(const Shard& shard) {
  std::vector<op::CompressedAttention> all;
  for (const Op& op : shard.program.ops) {
    if (const auto* own = std::get_if<op::CompressedAttention>(&op.body)) all.push_back(*own);
  }
  return all;
}

std::vector<float> frequencies_in(size_t layer, const Model& model) {
  const Shard shard = model.build_whole();
  const BufferId id = attentions_of(shard).at(layer).rope.frequencies;
  for (const auto& computed : shard.weights.computed) {
    if (computed.buffer == id) return computed.values;
  }
  return {};
}

TEST(V4, AnOverrideInThePublishedSpellingBeatsAFileInTransformers) {
  const auto plain = [](const char* overrides) { return small_model("v4/plain", overrides); };
  const Shard shard =
      plain(R"({"compress_ratios": [4, 0, 0, 0, 0], "num_hash_layers": 1})").build_whole();
  EXPECT_TRUE(attentions_of(shard).at(0).selection.valid());
  EXPECT_FALSE(attentions_of(shard).at(1).compressor.in.valid());
  EXPECT_EQ(shard.weights.expert_ids.size(), 1);
  // Of five pairs, the second turns by the base to the power of -1/5.
  EXPECT_NEAR(frequencies_in(0, plain(R"({"rope_theta": 32})")).at(1), 0.5, 1e-6);
  // YaRN's ramp then spans pairs 0 to 5, so a fifth of that is slowed by 16.
  EXPECT_NEAR(frequencies_in(1, plain(R"({"compress_rope_theta": 32})")).at(1),
              0.5 * (0.8 + 0.2 / 16), 1e-6);
  EXPECT_EQ(frequencies_in(1, plain(R"({"qk_rope_head_dim": 4})")).size(), 2);
  EXPECT_EQ(frequencies_in(1, plain(R"({"partial_rotary_factor": 0.3})")).size(), 3);
}

TEST(V4, ReadsNestedRopesAsTransformersDoes) {
  const Model model = small_model("v4/plain", R"({"rope_parameters": {
      "main": {"partial_rotary_factor": 0.2},
      "compress": {"partial_rotary_factor": 0.2, "rope_type": "yarn", "factor": 16}}})");
  EXPECT_EQ(frequencies_in(0, model).size(), 2);
  EXPECT_NEAR(attentions_of(model.build_whole()).at(1).rope.scale, 1.277259,
              1e-6);  // 1 + ln(16)/10
}

// These are from save_pretrained()'s default, which no small checkpoint has.
TEST(V4, KnowsTheNamesThatTransformersTranslatesBack) {
  EXPECT_EQ(text_model_name("model.layers.0.attn.norm.weight"),
            "model.layers.0.self_attn.kv_norm.weight");
  EXPECT_EQ(text_model_name("model.layers.12.hc_attn_fn"), "model.layers.12.attn_hc.fn");
  EXPECT_EQ(text_model_name("model.layers.1.ffn.experts.3.w2.weight"),
            "model.layers.1.mlp.experts.3.down_proj.weight");
  for (const char* name : {"model.layers.0.self_attn.indexer.wq_b.weight", "model.norm.weight",
                           "vision_tower.layers.0.attn.norm.weight", "model.layers.0", ""}) {
    EXPECT_EQ(text_model_name(name), name);
  }
}

TEST(V4, TakesTheFormatsOfItsTensorsAndNotOfItsConfig) {
  const auto formats = [](const char* name) {
    const Shard shard = stored_model(name).build_whole();
    std::vector<Element> elements;
    for (const char* module : {"mlp.experts.1.up", "self_attn.o_a", "self_attn.compressor.kv"}) {
      const std::vector<WeightSlice> slices = shard.weights.slices();
      const std::string tensor = fmt::format("model.layers.1.{}_proj.weight", module);
      const BufferId id = std::ranges::find(slices, tensor, &WeightSlice::tensor)->to.buffer;
      elements.push_back(shard.program[id].format.element);
    }
    return elements;
  };
  using enum Element;
  EXPECT_EQ(formats("v4/published"), (std::vector{kE2M1, kE4M3, kPlain}));
  EXPECT_EQ(formats("v4/fp8"), (std::vector{kE4M3, kPlain, kPlain}));
}

TEST(V4, NamesATokenThatItsTableSendsAstray) {
  const std::string source = small_folder("v4/published");
  const IndexedTensor table = TensorIndex(source).get("model.layers.0.mlp.gate.tid2eid");
  const TemporaryFolder folder;
  const auto checking = [&](std::array<int64_t, 2> row) {
    std::string bytes = read_file(source + "/" + kWeightsFile);
    std::memcpy(&bytes[table.offset + 5 * sizeof(row)], row.data(), sizeof(row));
    write_file(folder.path() + "/" + kWeightsFile, bytes);
    return [&] { Checkpoint(folder.path()).check(small_model("v4/published")); };
  };
  EXPECT_NO_THROW(checking({3, 0})());
  EXPECT_TRUE(fails_with(checking({4, 0}), {"layers.0.ffn.gate.tid2eid", "token 5 to expert 4,"}));
  EXPECT_TRUE(fails_with(checking({0, -1}), {"token 5 to expert -1,"}));
  EXPECT_TRUE(fails_with(checking({0, (int64_t{1} << 32) + 1}), {"expert 4294967297,"}));
  EXPECT_TRUE(fails_with(checking({2, 2}), {"token 5 to expert 2 twice"}));
}

TEST(V4, DummyTablesGiveEachTokenDistinctExpertsAndEachExpertItsShare) {
  const std::vector<int32_t> ids = dummy_expert_ids({"table", {{}, 0, 10'000, 6}, 30});
  for (auto row = ids.begin(); row != ids.end(); row += 6) {
    ASSERT_EQ(std::set(row, row + 6).size(), 6);
  }
  for (int32_t expert = 0; expert < 30; ++expert) {
    EXPECT_NEAR(std::ranges::count(ids, expert), 2000, 200);  // Five deviations.
  }
}

}  // namespace
}  // namespace lockstep::test
