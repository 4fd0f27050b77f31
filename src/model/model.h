#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/ids.h"
#include "base/wire.h"
#include "model/weights.h"
#include "plan/expert_placement.h"
#include "plan/layout.h"
#include "plan/request.h"
#include "program/program.h"

namespace lockstep {

// What the matrices of some modules really hold.
struct StoredElement {
  std::string modules;  // A part of their names, as in "experts".
  Element element = Element::kPlain;

  LOCKSTEP_WIRE_FIELDS(modules, element)
};

// What a checkpoint holds, if its config ties the head to the embedding.
enum class TiedTensors : uint8_t {
  kEmbedding,  // And perhaps a head that is a copy of it.
  kOnlyHead,   // Which is then the embedding too.
  kDifferent,  // Both. As in transformers, they are then not tied.
};

// All that defines a model but its weights, as JSON text. The leader sends it to every rank.
struct ModelSource {
  std::string config;             // config.json, with the overrides applied.
  std::string generation_config;  // Empty if the model has none.
  // The type of the checkpoint's matrices, from Checkpoint::matrix_dtype(). With dummy weights it
  // is absent, and the config's word stands.
  std::optional<DType> stored_dtype;
  std::string modelopt_config;    // hf_quant_config.json; empty if the model has none.
  std::string quantization_flag;  // The value of --quantization, unless it is int8 or int4.
  std::vector<StoredElement> stored_elements;          // From Checkpoint; empty with dummy weights.
  TiedTensors tied_tensors = TiedTensors::kEmbedding;  // From Checkpoint too.
  bool lacks_input_scales = false;                     // Likewise. NVFP4 is then for weights only.

  LOCKSTEP_WIRE_FIELDS(config, generation_config, stored_dtype, modelopt_config, quantization_flag,
                       stored_elements, tied_tensors, lacks_input_scales)
};

// Reads the configs in `folder`. `override_args` is the text of --json-model-override-args, or
// empty: each of its top-level keys replaces the config's.
ModelSource read_model_source(const std::string& folder, std::string_view override_args = {});

struct ModelFacts {
  std::string family;  // As in "deepseek_v2".
  int32_t layers = 0;
  int32_t vocab_size = 0;
  int32_t hidden = 0;
  int32_t heads = 0;
  int32_t experts = 0;  // Routed, in one layer; 0 for a dense model.
  int32_t experts_per_token = 0;
  int32_t context_length = 0;
  bool tied_head = false;        // Whether the head and the embedding are one matrix.
  bool has_draft_layer = false;  // For multi-token prediction, as the config has it.
  std::string draft_tensor;      // One that only such a layer has.
  int32_t dspark_drafts = 0;  // If DSpark stands in that layer's place: those of its usual block.
  DType matrix_dtype = DType::kBF16;  // As stored, and as the CPU holds them.
  // If the routed experts of every layer take their inputs in FP8: how they scale them.
  std::optional<ScaleFormat> fp8_experts;
  bool rounds_to_fp8 = false;      // Whether the projections become FP8 only while loading.
  bool fp8_cache = false;          // Whether the checkpoint asks for one.
  bool fp8_cache_on_cuda = false;  // Whether the model was trained with one.
  std::vector<Token> end_tokens;   // From both configs; ascending, and all in the vocabulary.
  SamplingDefaults sampling;
  std::vector<WindowGroup> windows;  // For Limits, but without run_pages.
  int32_t page_multiple = 1;         // What Limits::page_size must be a multiple of.
  int32_t cuda_page_size = 64;

  // A GPU's FP8 experts round their input in groups of 128, so rounding it before it travels loses
  // nothing.
  bool dispatches_fp8(Device device) const {
    return device == Device::kCuda && fp8_experts && hidden % 128 == 0;
  }
};

// One rank's part of a model.
struct Shard {
  Program program;
  WeightTable weights;
  // If the rank reports routed experts, for each layer of its stage: a Route::experts that stays as
  // it is until the step's end. Absent for a dense layer.
  std::vector<BufferId> chosen_experts;
};

struct Architecture;

// A validated model. It is immutable, cheap to copy, and touches no file.
class Model {
 public:
  // Throws an input error that names the key, for a bad value or a feature that lockstep lacks.
  explicit Model(const ModelSource& source);

  const ModelFacts& facts() const;

  // Any count of lanes, ranks in a lane and stages works, whatever the model's widths. The stages
  // must cover the layers, and expert_sets must divide the ranks of a stage: else an input error.
  // A placement decides what the weights are filled with, and nothing in the Program.
  Shard build(const Layout& layout, RankId rank, const ExpertPlacement& placement = {}) const;
  // The shard of a lone CPU rank, whose table holds every tensor whole.
  Shard build_whole() const;

 private:
  std::shared_ptr<const Architecture> architecture_;
};

}  // namespace lockstep
