#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>

#include "base/file.h"
#include "model/checkpoint.h"
#include "model/support.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

using Tensors = std::map<std::string, std::vector<float>>;
using Loader = std::function<void(const Shard&, WeightSink&, Progress&)>;

// Loads a shard, then calls visit(slice, for_each) for each of its slices. for_each(each) calls
// each(index within the whole tensor, value loaded).
template <class Visit>
void visit_loaded(const Shard& shard, const Loader& load, Visit visit) {
  MemorySink sink(shard.program);
  Progress progress;
  load(shard, sink, progress);
  EXPECT_GT(progress.bytes_to_load, 0);
  EXPECT_EQ(progress.bytes_loaded, progress.bytes_to_load);
  for (const WeightSlice& slice : shard.weights.slices()) {
    visit(slice, [&](const auto& each) {
      for (int64_t row = 0; row < slice.rows.size(); ++row) {
        for (int64_t col = 0; col < slice.cols.size(); ++col) {
          each((slice.rows.begin + row) * slice.shape.back() + slice.cols.begin + col,
               sink.at(slice.to.buffer, slice.to.first_row + row, col));
        }
      }
    });
  }
}

Tensors stored_tensors(const std::string& folder) {
  const std::string index = folder + "/" + kWeightsIndexFile;
  Tensors tensors;
  for (const std::string& file : file_exists(index) ? read_safetensors_index(index)
                                                    : std::vector<std::string>{kWeightsFile}) {
    const std::string path = fmt::format("{}/{}", folder, file);
    const std::string bytes = read_file(path);
    for (const StoredTensor& tensor : read_safetensors_header(path)) {
      std::vector<float>& values = tensors[tensor.name];
      values.resize(tensor.bytes / size_of(*tensor.dtype));
      convert(&bytes[tensor.offset], *tensor.dtype, values.data(), DType::kF32, std::ssize(values));
    }
  }
  return tensors;
}

// As the files have them, but with FP8 values multiplied by their scales, and without the layer for
// multi-token prediction.
Tensors model_tensors(const std::string& folder, const Model& model) {
  Tensors tensors = stored_tensors(folder);
  for (const WeightSlice& slice : model.build_whole().weights.slices()) {
    const auto scales = tensors.extract(slice.tensor + "_scale_inv");
    if (scales.empty()) continue;
    const int64_t cols = slice.shape.back();
    for (int64_t i = 0; float& value : tensors.at(slice.tensor)) {
      value *= scales.mapped().at(i / cols / 128 * ceil_div(cols, 128) + i % cols / 128);
      ++i;
    }
  }
  const std::string spare = fmt::format("model.layers.{}.", model.facts().layers);
  std::erase_if(tensors, [&](const auto& entry) { return entry.first.starts_with(spare); });
  return tensors;
}

// How many ranks should hold each value of a tensor; `end` is included.
Range expected_copies(const std::string& name, const Tensors& all, Split split) {
  const auto is = [&](std::initializer_list<const char*> parts) {
    return std::ranges::any_of(
        parts, [&](const char* part) { return name.find(part) != std::string::npos; });
  };
  const int stage_width = split.lanes * split.lane_width;
  if (is({"experts.", "_linear"})) return {1, 1};
  if (is({"mlp.gate.", "router"})) return {1, stage_width};
  if (is({"norm", "k_proj", "v_proj", "_a_proj", "indexer"})) return {split.lanes, stage_width};
  const bool at_both_ends = is({"embed"}) && !all.contains("lm_head.weight") && split.stages > 1;
  const int copies = split.lanes * (at_both_ends ? 2 : 1);
  return {copies, copies};
}

void expect_shards_make_up(const Tensors& whole, const Model& model, Split split,
                           const Loader& load) {
  const Layout layout = layout_of(model, split);
  std::map<std::string, std::vector<int>> copies;
  for (const auto& [name, values] : whole) copies[name].resize(values.size());
  for (int rank = 0; rank < layout.world_size(); ++rank) {
    visit_loaded(model.build(layout, {rank}), load, [&](const WeightSlice& slice, auto for_each) {
      const std::vector<float>& expected = whole.at(slice.tensor);
      std::vector<int>& held = copies.at(slice.tensor);
      int wrong = 0;
      for_each([&](int64_t index, float value) {
        wrong += value != expected.at(index) ? 1 : 0;
        ++held[index];
      });
      EXPECT_EQ(wrong, 0) << slice.tensor << " on rank " << rank;
    });
  }
  for (const auto& [name, held] : copies) {
    const Range expected = expected_copies(name, whole, split);
    const auto [fewest, most] = std::minmax_element(held.begin(), held.end());
    EXPECT_GE(*fewest, expected.begin) << name;
    EXPECT_LE(*most, expected.end) << name;
  }
}

TEST(Shards, HoldEveryStoredValueAsOftenAsTheyShould) {
  for (const char* name : kSmallModels) {
    const Model model = small_model(name);
    const Checkpoint checkpoint(small_folder(name));
    checkpoint.check(model);
    const Tensors stored = model_tensors(small_folder(name), model);
    for (const Split split : kSplits) {
      SCOPED_TRACE(describe(name, split));
      expect_shards_make_up(stored, model, split,
                            [&](const Shard& shard, WeightSink& sink, Progress& progress) {
                              checkpoint.load(shard, sink, progress);
                            });
    }
  }
}

TEST(Shards, OfDummyWeightsAreTheSameModelInEveryLayout) {
  const Loader load = [](const Shard& shard, WeightSink& sink, Progress& progress) {
    load_dummy_weights(shard.program, shard.weights, sink, progress);
  };
  for (const char* name : {"deepseek_v3", "deepseek_v3_fp8", "granitemoe"}) {
    const Model model = small_model(name);
    Tensors whole;
    visit_loaded(model.build_whole(), load, [&](const WeightSlice& slice, auto for_each) {
      std::vector<float>& values = whole[slice.tensor];
      for_each([&](int64_t index, float value) {
        if (index >= std::ssize(values)) values.resize(index + 1);
        values[index] = value;
      });
    });
    for (const Split split : {kSplits[2], kSplits.back()}) {
      SCOPED_TRACE(describe(name, split));
      expect_shards_make_up(whole, model, split, load);
    }
  }
}

TEST(Shards, DoNotGrowWithLayersOrExpertsWhereTheyNeedNot) {
  const auto build = [](const char* overrides) {
    const Model model = small_model("deepseek_v3", overrides);
    return model.build(layout_of(model, {.lanes = 2, .lane_width = 2}), {1});
  };
  const Shard base = build("");
  EXPECT_EQ(build(R"({"num_hidden_layers": 61})").program.bytes_in(Storage::kActivation),
            base.program.bytes_in(Storage::kActivation));
  const WeightTable wide = build(R"({"n_routed_experts": 256})").weights;
  EXPECT_EQ(wide.plain.size(), base.weights.plain.size());
  EXPECT_EQ(wide.of_experts.size(), base.weights.of_experts.size());
}

TEST(Shards, KeepStoredMatricesOnTheCpuAndBfloat16OnCuda) {
  const Model model = small_model("deepseek_v3", R"({"torch_dtype": "float16"})");
  for (const Device device : {Device::kCpu, Device::kCuda}) {
    Layout layout = layout_of(model, {});
    layout.device = device;
    const Shard shard = model.build(layout, {0});
    for (const WeightSlice& slice : shard.weights.slices()) {
      DType expected = slice.tensor.ends_with("mlp.gate.weight") ? DType::kF32 : DType::kF16;
      if (device == Device::kCuda) expected = DType::kBF16;
      if (slice.shape.size() == 1) expected = DType::kF32;
      EXPECT_EQ(shard.program[slice.to.buffer].dtype, expected) << slice.tensor;
    }
  }
}

TEST(Shards, OfAnFp8ModelStayFp8WhereTheOpsTakeIt) {
  const Model model = small_model("deepseek_v32");
  Layout layout = layout_of(model, {});
  layout.device = Device::kCuda;
  const Shard shard = model.build(layout, {0});
  for (const WeightSlice& slice : shard.weights.slices()) {
    const auto is = [&](const char* part) { return slice.tensor.find(part) != std::string::npos; };
    const bool wide =
        is("embed") || is("lm_head") || is("mlp.gate.") || is("kv_b_proj") || is("weights_proj");
    const DType expected = slice.shape.size() == 1 ? DType::kF32
                           : wide                  ? DType::kBF16
                                                   : DType::kF8E4M3;
    EXPECT_EQ(shard.program[slice.to.buffer].dtype, expected) << slice.tensor;
  }
}

TEST(Shards, OfAnImpossibleLayoutAreRefused) {
  const Model model = small_model("deepseek_v2");
  EXPECT_TRUE(fails_with([&] { model.build(layout_of(model, {.stages = 4}), {0}); },
                         {"4 pipeline stages", "3 layers"}));
  EXPECT_TRUE(
      fails_with([&] { model.build(layout_of(model, {.lane_width = 4, .expert_sets = 3}), {0}); },
                 {"expert-parallel size, 3", "4 ranks"}));
}

}  // namespace
}  // namespace lockstep::test
