// DeepSeek-V4. Its config has two spellings, the published one and transformers'. Sizes are
// required; other absent keys take transformers' defaults.
#include <algorithm>
#include <map>

#include "base/error.h"
#include "model/compressed_attention.h"
#include "model/dspark.h"
#include "model/families/families.h"
#include "model/layers.h"
#include "model/stage.h"
#include "model/streams.h"

namespace lockstep {
namespace {

struct V4Spec {
  StreamSpec streams;
  CompressedAttentionSpec attention;
  std::vector<CompressionSpec> compression;  // For each layer,
  std::vector<bool> hashed;                  // and whether a table names its experts.
  std::optional<DsparkSpec> dspark;
};

class V4Layers final : public LayerStack {
 public:
  V4Layers(ShardBuilder& builder, const V4Spec& spec)
      : builder_(builder),
        spec_(spec),
        width_(builder.model.facts.hidden),
        hidden_(builder.activation("hidden", Rows::kTokens, width_)),
        normed_(builder.activation("normed", Rows::kTokens, width_)),
        streams_(builder, spec.streams, "streams", Rows::kTokens) {}

  BufferId embeddings() const override { return hidden_; }

  std::vector<Handover> handed_to(int64_t /*layer*/) override {
    return {{"hidden", hidden_}, {"streams", streams_.values}, {"gates", streams_.gates}};
  }

  void before_layers(Range layers) override {
    for (int64_t index = layers.begin; index < layers.end; ++index) {
      if (spec_.hashed[index]) given_[index] = look_up_experts(builder_, index);
    }
  }

  void layer(int64_t index) override {
    attend(spec_.compression[index], entry_of(index), mean_after(index - 1));
    feed_forward(streams_, hidden_, given_[index]);
  }

  BufferId final_states() override {
    collapse(streams_, "model.", mean_after(builder_.model.facts.layers - 1));
    return normed_;
  }

  void draft(Vocabulary& vocabulary) override {
    spec_.dspark ? draft_a_block(vocabulary, *spec_.dspark) : draft_in_turn(vocabulary);
  }

 private:
  static op::StreamEntry entry_of(int64_t layer) {
    return layer == 0 ? op::StreamEntry::kCopy : op::StreamEntry::kMix;
  }

  StreamMean mean_after(int64_t layer) {
    if (!spec_.dspark || !builder_.layout.speculation.drafts_blocks()) return {};
    return target_mean(builder_, *spec_.dspark, layer);
  }

  // The MTP layer takes each of the streams as the last layer left it, not their collapse.
  void draft_in_turn(Vocabulary& vocabulary) {
    const float epsilon = builder_.model.epsilon;
    builder_.enter_layer(builder_.model.facts.layers);
    op::Norm state{
        streams_.values, builder_.norm("hnorm.weight", width_),
        builder_.activation("draft.streams", Rows::kTokens, spec_.streams.count * width_), epsilon};
    builder_.add("join.state.norm", state);
    builder_.leave_layers();

    const auto join_and_attend = [&] {
      builder_.add("join.embedding.norm",
                   op::Norm{hidden_, builder_.norm("enorm.weight", width_), normed_, epsilon});
      builder_.add("join.embedding", op::Linear{normed_, square("e_proj.weight"), hidden_});
      builder_.add("join.state", op::Linear{state.out, square("h_proj.weight"), streams_.values});
      attend({}, op::StreamEntry::kAdd);
    };
    const auto predict = [&] {
      const Streams picked(builder_, spec_.streams, "picked.streams", Rows::kSamples);
      const BufferId attended = builder_.activation("picked", Rows::kSamples, width_);
      builder_.add("pick.hidden", op::PickSamples{hidden_, attended});
      builder_.add("pick.streams", op::PickSamples{streams_.values, picked.values});
      builder_.add("pick.gates", op::PickSamples{streams_.gates, picked.gates});
      feed_forward(picked, attended, {});
      collapse(picked, "");
      state.in = picked.values;
      builder_.add("join.state.norm", state);
    };
    build_draft_rounds(builder_, vocabulary, {hidden_, normed_, join_and_attend, predict});
  }

  void draft_a_block(Vocabulary& vocabulary, const DsparkSpec& dspark) {
    const int64_t first = builder_.model.facts.layers;
    std::vector<op::VectorCache> windows;
    for (int32_t i = 0; i < builder_.model.draft_layers; ++i) {
      builder_.enter_layer(first + i);
      if (i == 0) join_targets(builder_, dspark, normed_);
      windows.push_back(store_window(builder_, spec_.attention, normed_));
    }
    builder_.leave_layers();
    builder_.set_round(1);
    vocabulary.embed(hidden_);
    for (int32_t i = 0; i < builder_.model.draft_layers; ++i) {
      builder_.enter_layer(first + i);
      attend({.stored_window = windows[i]}, entry_of(i));
      feed_forward(streams_, hidden_, {});
    }
    collapse(streams_, "");
    builder_.leave_layers();
    draft_from_block(builder_, vocabulary, dspark, normed_);
  }

  void attend(const CompressionSpec& compression, op::StreamEntry entry, StreamMean mean = {}) {
    streams_.mix("attention.mix", {"attn_hc.", "input_layernorm.weight", hidden_, normed_, entry},
                 mean);
    build_compressed_attention(builder_, spec_.attention, compression, normed_, hidden_);
  }

  void feed_forward(const Streams& streams, BufferId attended, BufferId given) {
    streams.mix("moe.mix", {"ffn_hc.", "post_attention_layernorm.weight", attended, normed_});
    build_moe(builder_, normed_, hidden_, given);
  }

  void collapse(const Streams& streams, const std::string& prefix, StreamMean mean = {}) {
    streams.mix("head.mix",
                {prefix + "hc_head.hc_", prefix + "norm.weight", hidden_, normed_,
                 op::StreamEntry::kMix, /*before_head=*/true},
                mean);
  }

  BufferId square(const std::string& tensor) {
    return builder_.stack(tensor, width_, {whole(tensor, width_)});
  }

  ShardBuilder& builder_;
  const V4Spec& spec_;
  int64_t width_;
  BufferId hidden_;  // The last branch's output, which has not yet entered the streams.
  BufferId normed_;
  Streams streams_;
  std::map<int64_t, BufferId> given_;  // By layer.
};

// A list may go on past the layers: for those that draft, or that an override has cut off.
template <class Entry>
std::vector<Entry> for_layers(const Config& config, std::string_view key,
                              std::vector<Entry> entries, int32_t layers) {
  if (std::ssize(entries) < layers) {
    config.refuse(key, fmt::format("it must have an entry for each of the {} layers", layers));
  }
  entries.resize(layers);
  return entries;
}

std::vector<CompressionSpec> read_compression(const Config& config, int32_t layers) {
  constexpr const char* kSparse = "compressed_sparse_attention";
  constexpr const char* kHeavy = "heavily_compressed_attention";
  const auto rate = [&](const char* key, const char* type, int32_t usual) {
    return config.integer(key, kCount,
                          config.object("compress_rates").integer(type, kCount, usual));
  };
  const CompressionSpec sparse{rate("compress_rate_csa", kSparse, 4), true};
  const CompressionSpec heavy{rate("compress_rate_hca", kHeavy, 128), false};
  std::vector<CompressionSpec> all;
  if (!config.has("layer_types")) {
    for (const int64_t ratio : config.integers("compress_ratios")) {
      if (ratio != 0 && ratio != 4 && ratio != 128) {
        config.refuse("compress_ratios", "each must be 0, 4 or 128");
      }
      all.push_back(ratio == 0 ? CompressionSpec{} : ratio == 4 ? sparse : heavy);
    }
    return for_layers(config, "compress_ratios", std::move(all), layers);
  }
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "sliding_attention" && type != kSparse && type != kHeavy) {
      config.refuse("layer_types",
                    fmt::format("each must be sliding_attention, {} or {}", kSparse, kHeavy));
    }
    all.push_back(type == kSparse ? sparse : type == kHeavy ? heavy : CompressionSpec{});
  }
  return for_layers(config, "layer_types", std::move(all), layers);
}

std::vector<bool> read_hashed(const Config& config, int32_t layers) {
  std::vector<bool> hashed;
  if (!config.has("mlp_layer_types")) {
    hashed.assign(config.integer("num_hash_layers", {0, kCount.most}, 3), true);
    hashed.resize(layers);
    return hashed;
  }
  for (const std::string& type : config.texts("mlp_layer_types")) {
    if (type != "hash_moe" && type != "moe")
      config.refuse("mlp_layer_types", "each must be hash_moe or moe");
    hashed.push_back(type == "hash_moe");
  }
  return for_layers(config, "mlp_layer_types", std::move(hashed), layers);
}

// `rope` may have a share of its own.
int32_t read_rotated_width(const Config& config, const Config& rope, int32_t head_dim) {
  constexpr const char* kShare = "partial_rotary_factor";
  const Config& holder = rope.has(kShare) ? rope : config;
  const bool as_share = holder.has(kShare) || !holder.has("qk_rope_head_dim");
  const char* key = as_share ? kShare : "qk_rope_head_dim";
  const int32_t width = as_share
                            ? static_cast<int32_t>(head_dim * holder.number(key, {0, 1}, 0.125))
                            : holder.integer(key, kCount);
  if (width == 0 || width % 2 != 0 || width >= head_dim) {
    holder.refuse(
        key, fmt::format("it must rotate some pairs of a head's {} values, and not all", head_dim));
  }
  return width;
}

// transformers' spelling has a RoPE for each kind of layer. The published one has a scaling that
// only layers with a compressor take, and in which YaRN leaves the size of their vectors alone.
void read_ropes(const Config& config, CompressedAttentionSpec& spec) {
  constexpr const char* kOriginal = "original_max_position_embeddings";
  const Config all = rope_object(config);
  const bool nested = all.has("compress");
  if (all.has("main") != nested) {
    all.refuse(nested ? "main" : "compress", "main and compress must come together");
  }
  if (!nested) refuse_ropes_by_layer(all);
  const Config main = all.object("main");
  const Config compress = all.object("compress");
  if (nested && config.has(kOriginal)) {
    config.refuse(kOriginal, "beside nested rope_parameters it belongs in their compress");
  }
  const int32_t width = read_rotated_width(config, main, spec.head_dim);
  if (read_rotated_width(config, compress, spec.head_dim) != width) {
    compress.refuse("partial_rotary_factor",
                    fmt::format("it must rotate {} values, as main does", width));
  }
  const auto read = [&](const Config& own, const Config& scaling, const char* key, double usual) {
    const double theta = own.number("rope_theta", kTheta, config.number(key, kTheta, usual));
    RopeSpec rope = read_rope(config, scaling, theta, width);
    rope.adjacent_pairs = true;
    return rope;
  };
  spec.window_rope = read(main, main, "rope_theta", 1e4);
  spec.compressed_rope = read(compress, nested ? compress : all, "compress_rope_theta", 1.6e5);
  if (!nested && !all.has("attention_factor")) spec.compressed_rope.scale = 1;
}

CompressedAttentionSpec read_v4_attention(const Config& config, int32_t heads) {
  if (config.integer("num_key_value_heads", kCount, 1) != 1) {
    config.refuse("num_key_value_heads", "all heads of DeepSeek-V4 share one vector");
  }
  if (config.has("index_topk_pattern") ||
      config.integer("index_topk_freq", {0, kCount.most}, 1) > 1) {
    config.refuse(config.has("index_topk_pattern") ? "index_topk_pattern" : "index_topk_freq",
                  "DeepSeek-V4's layers cannot share an indexer");
  }
  CompressedAttentionSpec spec{.query_rank = config.integer("q_lora_rank", kWidth),
                               .head_dim = config.integer("head_dim", kCount),
                               .window = config.integer("sliding_window", {2, kCount.most}),
                               .output_groups = config.integer("o_groups", kCount),
                               .output_rank = config.integer("o_lora_rank", kWidth)};
  if (heads % spec.output_groups != 0) {
    config.refuse("o_groups",
                  fmt::format("it must divide num_attention_heads, which is {}", heads));
  }
  read_ropes(config, spec);
  const auto rotated = static_cast<double>(2 * spec.window_rope.frequencies.size());
  spec.indexer = {.heads = config.integer("index_n_heads", kCount),
                  .head_dim = config.integer("index_head_dim", {rotated, kCount.most}),
                  .top_k = config.integer("index_topk", kWidth)};
  return spec;
}

void read_v4_experts(const Config& config, Architecture& model) {
  read_experts(config, config.spelling({"moe_intermediate_size", "intermediate_size"}), model);
  config.choice("scoring_func", {"sqrtsoftplus"});
  config.choice("topk_method", {"noaux_tc"});
  if (!config.flag("norm_topk_prob", true)) {
    config.refuse("norm_topk_prob", "DeepSeek-V4 always renormalises its experts' weights");
  }
  if (config.integer("n_shared_experts", {0, kCount.most}, 1) != 1) {
    config.refuse("n_shared_experts", "DeepSeek-V4 always has one");
  }
  MoeSpec& moe = model.moe;
  moe.shared_width = moe.width;
  moe.limit = static_cast<float>(config.number("swiglu_limit", kPositive, 10));
  moe.routing.scoring = op::Scoring::kSqrtSoftplus;
  moe.routing.renormalise = true;
  moe.routing.scale = static_cast<float>(config.number("routed_scaling_factor", kPositive, 1.5));
  moe.router_bias = "mlp.gate.e_score_correction_bias";
}

// A checkpoint with DSpark keeps that under the MTP layer's name, and still counts one such layer.
void describe_drafter(const Config& config, const V4Spec& spec, Architecture& model) {
  ModelFacts& facts = model.facts;
  facts.has_draft_layer =
      !spec.dspark && config.integer("num_nextn_predict_layers", {0, kCount.most}, 1) > 0;
  model.draft_prefix = "model.mtp.";
  facts.draft_tensor =
      model.draft_prefix + (spec.dspark ? "0.main_proj.weight" : "0.e_proj.weight");
  if (!spec.dspark) return;
  // A block's first token reads a whole window before itself.
  int32_t& kept = facts.windows.front().window;
  kept = std::max(kept, spec.attention.window + 1);
}

}  // namespace

Architecture read_deepseek_v4(const Config& config) {
  Architecture model = read_basics(config);
  ModelFacts& facts = model.facts;
  facts.family = "deepseek_v4";
  facts.fp8_cache_on_cuda = true;
  model.obeys_stored_elements = true;
  model.has_deepseek_names = true;
  read_v4_experts(config, model);
  const V4Spec spec{read_streams(config), read_v4_attention(config, facts.heads),
                    read_compression(config, facts.layers), read_hashed(config, facts.layers),
                    read_dspark(config, model)};
  describe_cache(spec.attention, spec.compression, facts);
  describe_drafter(config, spec, model);
  model.build = [spec](ShardBuilder& builder) {
    V4Layers layers(builder, spec);
    build_stage(builder, layers);
  };
  return model;
}

}  // namespace lockstep
