#include "model/checkpoint.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "base/file.h"
#include "model/support.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

constexpr const char* kShard = "model-00002-of-00004.safetensors";

struct Entry {
  std::string name;
  std::string type;
  std::vector<int64_t> shape;
  std::string bytes;
};

std::string framed(const std::string& header) {
  return wire::encode(uint64_t{header.size()}) + header;
}

std::string serialise(const std::vector<Entry>& entries) {
  std::string header = R"({"__metadata__": {})";
  std::string data;
  for (const Entry& entry : entries) {
    std::string shape;
    for (const int64_t extent : entry.shape) shape += fmt::format(",{}", extent);
    header += fmt::format(R"(,"{}": {{"dtype": "{}", "shape": [{}], "data_offsets": [{}, {}]}})",
                          entry.name, entry.type, shape.substr(1), data.size(),
                          data.size() + entry.bytes.size());
    data += entry.bytes;
  }
  return framed(header + "}") + data;
}

// Tensors for `model` whose values count up from 0 and wrap round before bfloat16 would round.
std::vector<Entry> counting_tensors(const Model& model, DType dtype) {
  std::vector<Entry> entries;
  for (const WeightSlice& slice : model.build_whole().weights.slices()) {
    std::vector<float> values(slice.rows.size() * slice.cols.size());
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 251);
    std::string bytes(values.size() * size_of(dtype), '\0');
    convert(values.data(), DType::kF32, bytes.data(), dtype, std::ssize(values));
    entries.push_back({slice.tensor, dtype == DType::kF32 ? "F32" : "BF16", slice.shape, bytes});
  }
  return entries;
}

TEST(TiedTensors, StayOneMatrixOnlyIfTheHeadIsACopy) {
  const TemporaryFolder folder;
  const std::string values(3 << 20, 'a');
  const auto with_head = [&](const std::string& head) {
    const std::vector<int64_t> shape{3, 1 << 19};
    folder.write("model.safetensors",
                 serialise({{"model.embed_tokens.weight", "BF16", shape, values},
                            {"lm_head.weight", "BF16", shape, head}}));
    return Checkpoint(folder.path()).tied_tensors();
  };
  EXPECT_EQ(with_head(values), TiedTensors::kEmbedding);
  EXPECT_EQ(with_head(values.substr(1) + "b"), TiedTensors::kDifferent);
}

class CheckpointTest : public ::testing::Test {
 protected:
  auto checking(const char* name, const char* overrides = "") const {
    return [=, this] { Checkpoint(folder_.path()).check(small_model(name, overrides)); };
  }
  void store(const std::vector<Entry>& entries) const {
    folder_.write(kWeightsFile, serialise(entries));
  }

  TemporaryFolder folder_;
};

TEST_F(CheckpointTest, NamesAMissingOrDamagedShard) {
  const auto check = checking("deepseek_v2_lite");
  EXPECT_TRUE(fails_with(check, {folder_.path(), "--load-format dummy"}));
  folder_.copy_from(small_folder("deepseek_v2_lite"));
  EXPECT_NO_THROW(check());

  const std::string sound = read_file(folder_ / kShard);
  const auto entry = [](const char* text) { return framed(fmt::format(R"({{"x": {}}})", text)); };
  for (const auto& [content, message] : std::initializer_list<std::pair<std::string, const char*>>{
           {sound.substr(0, sound.size() - 1), "is truncated"},
           {sound.substr(0, 100), "is truncated"},
           {"", "is truncated: it has 0 bytes"},
           {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
           {"<!DOCTYPE html>", "its header claims"},
           {framed("{"), "not valid JSON"},
           {framed("[]"), "not a JSON object"},
           {entry("7"), "x is malformed"},
           {entry(R"({"dtype": "F32", "shape": [-1], "data_offsets": [0, 0]})"), "x is malformed"},
           {entry(R"({"dtype": "F32", "shape": [1], "data_offsets": [4, 0]})"), "x is malformed"},
           {entry(R"({"dtype": "F32", "shape": [2], "data_offsets": [0, 4]})"), "do not fit"},
           {entry(R"({"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]})"),
            "do not fit"},
           {read_file(folder_ / "model-00001-of-00004.safetensors"), "is in both"}}) {
    folder_.write(kShard, content);
    EXPECT_TRUE(fails_with(check, {kShard, message}));
  }
  ASSERT_EQ(unlink((folder_ / kShard).c_str()), 0);
  EXPECT_TRUE(fails_with(check, {kShard, "is missing"}));
  ASSERT_EQ(mkfifo((folder_ / kShard).c_str(), 0600), 0);
  EXPECT_TRUE(fails_with(check, {"cannot read", kShard}));
}

TEST_F(CheckpointTest, NamesABadIndex) {
  for (const auto& [content, message] : std::initializer_list<std::pair<const char*, const char*>>{
           {"{", "not valid JSON"},
           {"[]", "no weight_map"},
           {R"({"weight_map": {"x": 1}})", "not a file in its folder"},
           {R"({"weight_map": {"x": "../other"}})", "not a file in its folder"}}) {
    folder_.write(kWeightsIndexFile, content);
    EXPECT_TRUE(fails_with(checking("llama"), {kWeightsIndexFile, message}));
  }
}

TEST_F(CheckpointTest, NamesATensorThatDoesNotFitTheModel) {
  std::vector<Entry> entries = counting_tensors(small_model("llama"), DType::kBF16);
  store(entries);
  EXPECT_NO_THROW(checking("llama", R"({"num_hidden_layers": 2})")());
  EXPECT_TRUE(fails_with(checking("llama", R"({"num_hidden_layers": 4})"),
                         {"lacks the tensor model.layers.3."}));
  EXPECT_TRUE(fails_with(checking("llama", R"({"intermediate_size": 99})"),
                         {"model.layers.0.mlp.gate_proj.weight", "[100, 72]", "[99, 72]"}));

  entries.push_back({"model.layers.1.self_attn.q_proj.bias", "BF16", {1}, "xx"});
  store(entries);
  EXPECT_TRUE(fails_with(checking("llama"), {"model.layers.1.self_attn.q_proj.bias"}));
  entries.front().type = "F8_E5M2";
  store(entries);
  EXPECT_TRUE(fails_with(checking("llama"), {entries.front().name, "F8_E5M2"}));
}

TEST_F(CheckpointTest, NamesWhatDoesNotFitFp8) {
  const auto check = checking("deepseek_v32");
  std::vector<Entry> entries = counting_tensors(small_model("deepseek_v32"), DType::kBF16);
  store(entries);
  EXPECT_TRUE(fails_with(check, {"q_a_proj", "BF16", R"({"quantization_config": null})"}));
  EXPECT_NO_THROW(checking("deepseek_v32", R"({"quantization_config": null})")());

  const auto to_fp8 = [&](size_t index) {
    entries[index].type = "F8_E4M3";
    entries[index].bytes.resize(entries[index].bytes.size() / 2);
    store(entries);
  };
  to_fp8(1);
  EXPECT_TRUE(fails_with(check, {entries[1].name, "only for matrices"}));
  to_fp8(0);
  EXPECT_TRUE(fails_with(check, {"lacks the tensor model.embed_tokens.weight_scale_inv"}));
  entries.push_back({"model.embed_tokens.weight_scale_inv", "F32", {1, 1}, "xxxx"});
  store(entries);
  EXPECT_TRUE(fails_with(check, {"weight_scale_inv", "[1, 1]", "[2, 1]"}));
}

// Scales in bfloat16, as Qwen's are, and a shard that begins inside a block.
TEST_F(CheckpointTest, ScalesFp8SlicesLargerThanOneRead) {
  const auto model_with = [](const char* quantisation) {
    return small_model("deepseek_v3_fp8", fmt::format(R"({{{} "num_hidden_layers": 1,
        "num_attention_heads": 3, "qk_nope_head_dim": 2100, "q_lora_rank": 1100}})",
                                                      quantisation));
  };
  const auto scale_at = [](int64_t row, int64_t col) {
    return static_cast<float>(row + 2 * col + 1);
  };
  const Shard whole = model_with("").build_whole();
  std::vector<Entry> entries = counting_tensors(model_with(""), DType::kBF16);
  for (size_t i = 0; const WeightSlice& slice : whole.weights.slices()) {
    Entry& entry = entries[i++];
    if (!whole.program[slice.to.buffer].scales.valid()) continue;
    entry.type = "F8_E4M3";
    entry.bytes.assign(entry.bytes.size() / 2, '\x38');  // Ones.
    Entry scales{slice.tensor + "_scale_inv",
                 "BF16",
                 {ceil_div(slice.shape[0], 128), ceil_div(slice.shape[1], 128)}};
    for (int64_t s = 0; s < scales.shape[0] * scales.shape[1]; ++s) {
      scales.bytes +=
          wire::encode(float_to_bf16(scale_at(s / scales.shape[1], s % scales.shape[1])));
    }
    entries.push_back(scales);
  }
  store(entries);

  for (const char* quantisation : {"", R"("quantization_config": null,)"}) {
    const Model model = model_with(quantisation);
    const Shard shard = model.build(layout_of(model, {.lane_width = 3}), {1});
    MemorySink sink(shard.program);
    Progress progress;
    Checkpoint(folder_.path()).load(shard, sink, progress);
    const WeightSlice& slice = *std::ranges::find(
        shard.weights.plain, "model.layers.0.self_attn.q_b_proj.weight", &WeightSlice::tensor);
    for (int64_t row = 0; row < slice.rows.size(); ++row) {
      ASSERT_EQ(sink.at(slice.to.buffer, row, row % 1100),
                scale_at((slice.rows.begin + row) / 128, row % 1100 / 128));
    }
  }
}

TEST_F(CheckpointTest, ChoosesATypeThatHoldsEveryMatrixExactly) {
  const Model model = small_model("deepseek_v2");
  const std::vector<Entry> wide = counting_tensors(model, DType::kF32);
  const auto dtype_when_widening = [&](std::string_view ending) {
    std::vector<Entry> entries = counting_tensors(model, DType::kBF16);
    for (size_t i = 0; i < entries.size(); ++i) {
      if (entries[i].name.ends_with(ending)) entries[i] = wide[i];
    }
    store(entries);
    return Checkpoint(folder_.path()).matrix_dtype();
  };
  EXPECT_EQ(dtype_when_widening("norm.weight"), DType::kBF16);
  EXPECT_EQ(dtype_when_widening("mlp.gate.weight"), DType::kBF16);
  EXPECT_EQ(dtype_when_widening("lm_head.weight"), DType::kF32);
}

TEST_F(CheckpointTest, FingerprintFollowsTheTensorsAndNotTheirPlace) {
  std::vector<Entry> entries = counting_tensors(small_model("llama"), DType::kBF16);
  const uint64_t original = Checkpoint(small_folder("llama")).fingerprint();
  store(entries);
  EXPECT_EQ(Checkpoint(folder_.path()).fingerprint(), original);
  std::swap(entries.front().shape[0], entries.front().shape[1]);
  store(entries);
  EXPECT_NE(Checkpoint(folder_.path()).fingerprint(), original);
}

TEST_F(CheckpointTest, ConvertsSlicesLargerThanOneRead) {
  const Model model =
      small_model("llama", R"({"num_hidden_layers": 1, "intermediate_size": 16001})");
  store(counting_tensors(model, DType::kF32));
  for (const int nodes : {1, 2}) {
    Layout layout = layout_of(model, {.lane_width = 4});
    layout.nodes = nodes;
    const Shard shard = model.build(layout, {3});
    MemorySink sink(shard.program);
    Progress progress;
    Checkpoint(folder_.path())
        .load(shard, sink, progress, columns_of_node(model, layout, nodes - 1));
    for (const WeightSlice& slice : shard.weights.slices()) {
      const int64_t last_col = slice.cols.size() - 1;
      for (int64_t row = 0; row < slice.rows.size(); ++row) {
        ASSERT_EQ(sink.at(slice.to.buffer, slice.to.first_row + row, last_col),
                  ((slice.rows.begin + row) * slice.shape.back() + slice.cols.end - 1) % 251)
            << slice.tensor;
      }
    }
  }
}

TEST_F(CheckpointTest, LeavesOtherNodesColumnsOnTheDisk) {
  const Model model =
      small_model("llama", R"({"num_hidden_layers": 1, "intermediate_size": 16000})");
  store(counting_tensors(model, DType::kF32));
  const Checkpoint checkpoint(folder_.path());
  // Holes take no memory until they are read, even where the folder is itself in memory.
  const std::string path = folder_ / kWeightsFile;
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path));
  std::filesystem::resize_file(path, 0);
  std::filesystem::resize_file(path, bytes);

  Layout layout = layout_of(model, {.lane_width = 8});
  layout.nodes = 4;
  for (const int32_t rank : {2, 3}) {
    const Shard shard = model.build(layout, {rank});
    MemorySink sink(shard.program);
    Progress progress;
    checkpoint.load(shard, sink, progress, columns_of_node(model, layout, 1));
  }
  const int64_t page = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> cached(ceil_div(bytes, page));
  void* mapping = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, WeightFile(path).fd(), 0);
  ASSERT_EQ(mincore(mapping, bytes, cached.data()), 0);
  munmap(mapping, bytes);
  // The node needs a quarter. With all of down_proj it would be a half.
  EXPECT_LT(std::ranges::count(cached, 1) * page, bytes / 3);
}

TEST_F(CheckpointTest, NamesAFileCutShortAfterTheCheck) {
  folder_.copy_from(small_folder("llama"));
  const Checkpoint checkpoint(folder_.path());
  ASSERT_EQ(truncate((folder_ / kWeightsFile).c_str(), 50000), 0);
  const Model model = small_model("llama");
  const Shard shard = model.build(layout_of(model, {.lane_width = 2}), {0});
  MemorySink sink(shard.program);
  Progress progress;
  EXPECT_TRUE(
      fails_with([&] { checkpoint.load(shard, sink, progress); }, {kWeightsFile, "truncated"}));
}

}  // namespace
}  // namespace lockstep::test
