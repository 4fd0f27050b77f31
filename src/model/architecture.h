#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "model/model.h"
#include "model/quantization_config.h"
#include "model/rope.h"
#include "model/tensor_names.h"
#include "program/ops.h"

// A model as data. A family fills it in from the config, and the layer builders read it.
namespace lockstep {

class ShardBuilder;

struct GqaSpec {
  int32_t kv_heads = 0;
  int32_t head_dim = 0;
  bool normalises_heads = false;
  float softmax_scale = 0;
  RopeSpec rope;
};

// Sparse attention: each token attends to the `top_k` positions that these heads score highest.
struct IndexerSpec {
  int32_t heads = 0;
  int32_t head_dim = 0;
  int32_t top_k = 0;
  bool adjacent_pairs = false;  // Of its RoPE, which need not be MLA's.
  // The layers that have no indexer, and attend to what the last one before them selected.
  std::set<int64_t> sharing_layers;
};

struct MlaSpec {
  int32_t query_rank = 0;  // 0 projects the queries straight from the hidden state.
  int32_t latent_dim = 0;
  int32_t nope_dim = 0;
  int32_t rope_dim = 0;
  int32_t value_dim = 0;
  float softmax_scale = 0;
  RopeSpec rope;
  std::optional<IndexerSpec> indexer;  // Needs a query rank.
};

// Tensor names are those within a layer.
struct MoeSpec {
  std::vector<bool> in_layer;  // Empty for a dense model.
  int32_t width = 0;
  int32_t shared_width = 0;                              // Of all shared experts together.
  float limit = std::numeric_limits<float>::infinity();  // See op::MlpWeights.
  op::Route routing;                                     // Without its buffers.
  std::string router = "mlp.gate.weight";
  std::string router_bias;  // Empty if there is none.
  // If these are set, all experts share the tensors [experts, 2 * width, hidden] and
  // [experts, hidden, width]. Otherwise each is an MLP of its own under "mlp.experts".
  std::string stacked_gate_up;
  std::string stacked_down;
};

struct Architecture {
  ModelFacts facts;
  std::function<void(ShardBuilder&)> build;  // Adds a rank's ops and weights.
  std::variant<GqaSpec, MlaSpec> attention;  // For build_attention().
  int32_t draft_layers = 1;
  // What stands before a draft layer's own number in its tensors' names. Without it, they go on
  // from the model's last layer.
  std::string draft_prefix;
  std::optional<Token> draft_filler;  // See op::Accept.
  int32_t dense_width = 0;
  MoeSpec moe;
  QuantizationScheme quantization;
  bool obeys_stored_elements = false;  // Whether ModelSource::stored_elements beats the config.
  bool has_deepseek_names = false;     // Whether it is published under DeepSeek's own.
  std::string embedding_tensor = kEmbeddingTensor;
  float epsilon = 0;
  float embedding_scale = 1;
  float branch_scale = 1;  // Of what attention and MLPs add to the residual.
  float logit_scale = 1;
};

}  // namespace lockstep
