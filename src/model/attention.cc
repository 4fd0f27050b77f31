#include <cmath>

#include "base/error.h"
#include "model/layers.h"

namespace lockstep {
namespace {

// DeepSeek's code and transformers both use this in MLA's and the indexer's norms, whatever
// rms_norm_eps is.
constexpr float kLatentEpsilon = 1e-6F;

struct HeadShare {
  Range heads;
  Range kv_heads;
};

// A rank takes whole key/value heads with their queries. Where ranks outnumber those heads, several
// keep a copy of the same one and divide its queries.
HeadShare share_heads(int64_t heads, int64_t kv_heads, int ranks, int index) {
  const int64_t group = heads / kv_heads;
  if (ranks <= kv_heads) {
    const Range held = split(kv_heads, ranks, index);
    return {scaled(held, group), held};
  }
  int64_t kv_head = 0;
  while (!split(ranks, kv_heads, kv_head).contains(index)) ++kv_head;
  const Range holders = split(ranks, kv_heads, kv_head);
  const Range part = split(group, holders.size(), index - holders.begin);
  return {{kv_head * group + part.begin, kv_head * group + part.end}, {kv_head, kv_head + 1}};
}

HeadShare share_of(const ShardBuilder& builder) {
  const int64_t heads = builder.model.facts.heads;
  const auto* gqa = std::get_if<GqaSpec>(&builder.model.attention);
  return share_heads(heads, gqa != nullptr ? gqa->kv_heads : heads, builder.layout.lane_width,
                     builder.place.index);
}

void project_output(ShardBuilder& builder, Range heads, int64_t value_dim, BufferId in,
                    BufferId out) {
  const BufferId weight = builder.output_columns(
      "self_attn.o_proj.weight", builder.model.facts.heads * value_dim, scaled(heads, value_dim));
  builder.add("attention.output", op::Linear{in, weight, out});
}

void attend(ShardBuilder& builder, const GqaSpec& spec, const HeadShare& share, BufferId in,
            BufferId out) {
  const ModelFacts& facts = builder.model.facts;
  const int64_t dim = spec.head_dim;
  const Range kv_rows = scaled(share.kv_heads, dim);
  const BufferId qkv =
      builder.stack("self_attn.qkv", facts.hidden,
                    {{"self_attn.q_proj.weight", facts.heads * dim, scaled(share.heads, dim)},
                     {"self_attn.k_proj.weight", spec.kv_heads * dim, kv_rows},
                     {"self_attn.v_proj.weight", spec.kv_heads * dim, kv_rows}});
  op::GqaAttention attention{
      .qkv = builder.project("attention.qkv", in, qkv),
      .cache = builder.plane("cache", kv_rows, 2, builder.layout.cache_dtype, spec.head_dim),
      .out = builder.activation("attention.heads", Rows::kTokens, share.heads.size() * dim),
      .rope = builder.rope(spec.rope),
      .heads = static_cast<int32_t>(share.heads.size()),
      .kv_heads = static_cast<int32_t>(share.kv_heads.size()),
      .head_dim = spec.head_dim,
      .softmax_scale = spec.softmax_scale,
      .epsilon = builder.model.epsilon};
  if (spec.normalises_heads) {
    attention.q_norm = builder.norm("self_attn.q_norm.weight", dim);
    attention.k_norm = builder.norm("self_attn.k_norm.weight", dim);
  }
  builder.add("attention.attend", attention);
  project_output(builder, share.heads, dim, attention.out, out);
}

// From the first columns of `fused`.
BufferId normalise_low_rank(ShardBuilder& builder, int64_t rank, BufferId fused) {
  const BufferId normed = builder.activation("attention.q_norm", Rows::kTokens, rank);
  builder.add("attention.q_norm",
              op::Norm{fused, builder.norm("self_attn.q_a_layernorm.weight", rank), normed,
                       kLatentEpsilon});
  return normed;
}

// All layers write or read the one buffer.
BufferId selection_buffer(ShardBuilder& builder, const IndexerSpec& spec) {
  return builder.activation("indexer.selection", Rows::kTokens, spec.top_k, DType::kI32);
}

BufferId weigh_indexer_heads(ShardBuilder& builder, const IndexerSpec& spec, BufferId in) {
  const BufferId head_weights =
      builder.activation("indexer.weights", Rows::kTokens, spec.heads, DType::kF32);
  builder.add("indexer.weights",
              op::Linear{in, builder.router("self_attn.indexer.weights_proj.weight", spec.heads),
                         head_weights});
  return head_weights;
}

// Every rank of the lane runs the whole indexer on the same values, so all select alike.
BufferId select_positions(ShardBuilder& builder, const MlaSpec& mla, BufferId head_weights,
                          BufferId low_rank, BufferId fused) {
  const IndexerSpec& spec = *mla.indexer;
  const TensorRows queries = whole("self_attn.indexer.wq_b.weight", spec.heads * spec.head_dim);
  op::Indexer indexer{
      .q = builder.project("indexer.q", low_rank,
                           builder.stack(queries.tensor, mla.query_rank, {queries})),
      .k = fused,
      .head_weights = head_weights,
      .k_norm = builder.norm("self_attn.indexer.k_norm.weight", spec.head_dim),
      .k_bias = builder.bias("self_attn.indexer.k_norm.bias", spec.head_dim),
      .cache = builder.plane("indexer.cache", {0, spec.head_dim}, 1, builder.layout.cache_dtype,
                             kScaleBlock),
      .selection = selection_buffer(builder, spec),
      .rope = builder.rope(mla.rope),
      .k_column = mla.query_rank,
      .heads = spec.heads,
      .head_dim = spec.head_dim,
      .scale = 1 / std::sqrt(static_cast<float>(spec.heads * spec.head_dim)),
      .epsilon = kLatentEpsilon};
  indexer.rope.adjacent_pairs = spec.adjacent_pairs;
  builder.add("indexer.select", indexer);
  return indexer.selection;
}

// Sets the queries, the latent and the selection of `attention`. All that multiplies the layer's
// input is one matrix, with the latent last because it alone ends in a partial block of scales.
void project_input(ShardBuilder& builder, const MlaSpec& spec, Range heads, BufferId in,
                   op::MlaAttention& attention) {
  const ModelFacts& facts = builder.model.facts;
  const bool low_rank = spec.query_rank > 0;
  const int64_t query_dim = spec.nope_dim + spec.rope_dim;
  const TensorRows queries{low_rank ? "self_attn.q_b_proj.weight" : "self_attn.q_proj.weight",
                           facts.heads * query_dim, scaled(heads, query_dim)};
  std::vector parts{low_rank ? whole("self_attn.q_a_proj.weight", spec.query_rank) : queries};
  attention.selection = selection_entering(builder, builder.layer());
  const bool selects = spec.indexer && !attention.selection.valid();
  if (selects) parts.push_back(whole("self_attn.indexer.wk.weight", spec.indexer->head_dim));
  for (const TensorRows& part : parts)
    attention.kv_column += static_cast<int32_t>(part.rows.size());
  parts.push_back(whole("self_attn.kv_a_proj_with_mqa.weight", spec.latent_dim + spec.rope_dim));

  // Activations of one name share their memory, and so must be equally wide.
  const char* name = spec.indexer && !selects ? "attention.qkv_only" : "attention.qkv";
  attention.q = attention.kv =
      builder.project(name, in, builder.stack("self_attn.qkv", facts.hidden, parts));
  if (!low_rank) return;
  // Products of the same input follow one another, so that a backend can run them together.
  const BufferId head_weights =
      selects ? weigh_indexer_heads(builder, *spec.indexer, in) : BufferId{};
  const BufferId normed = normalise_low_rank(builder, spec.query_rank, attention.kv);
  attention.q = builder.project("attention.q", normed,
                                builder.stack(queries.tensor, spec.query_rank, {queries}));
  if (!selects) return;
  attention.selection = select_positions(builder, spec, head_weights, normed, attention.kv);
}

// As in FlashMLA's format, FP8 is for the latent alone: no norm bounds the rotated key.
void add_latent_cache(ShardBuilder& builder, const MlaSpec& spec, op::MlaAttention& attention) {
  const DType dtype = builder.layout.cache_dtype;
  if (dtype == DType::kF8E4M3) {
    attention.cache = builder.plane("cache", {0, spec.latent_dim}, 1, dtype, kScaleBlock);
    attention.rope_cache = builder.plane("rope_cache", {0, spec.rope_dim}, 1, DType::kBF16);
  } else {
    attention.cache = builder.plane("cache", {0, spec.latent_dim + spec.rope_dim}, 1, dtype);
  }
}

void attend(ShardBuilder& builder, const MlaSpec& spec, const HeadShare& share, BufferId in,
            BufferId out) {
  const int64_t up_dim = spec.nope_dim + spec.value_dim;
  const TensorRows kv_up{"self_attn.kv_b_proj.weight", builder.model.facts.heads * up_dim,
                         scaled(share.heads, up_dim)};
  op::MlaAttention attention{
      .kv_norm = builder.norm("self_attn.kv_a_layernorm.weight", spec.latent_dim),
      .kv_up = builder.dequantised(spec.latent_dim, kv_up),
      .out =
          builder.activation("attention.heads", Rows::kTokens, share.heads.size() * spec.value_dim),
      .rope = builder.rope(spec.rope),
      .heads = static_cast<int32_t>(share.heads.size()),
      .nope_dim = spec.nope_dim,
      .rope_dim = spec.rope_dim,
      .value_dim = spec.value_dim,
      .latent_dim = spec.latent_dim,
      .softmax_scale = spec.softmax_scale,
      .epsilon = kLatentEpsilon};
  add_latent_cache(builder, spec, attention);
  project_input(builder, spec, share.heads, in, attention);
  builder.add("attention.attend", attention);
  project_output(builder, share.heads, spec.value_dim, attention.out, out);
}

int32_t rotated_width(const Config& config, std::string_view key, std::optional<int32_t> fallback) {
  const int32_t width = config.integer(key, kCount, fallback);
  if (width == 0 || width % 2 != 0) {
    config.refuse(key, fmt::format("heads of {} values cannot be rotated in pairs", width));
  }
  return width;
}

}  // namespace

GqaSpec read_gqa(const Config& config, const ModelFacts& facts, int32_t default_head_dim) {
  GqaSpec spec;
  spec.kv_heads = config.integer("num_key_value_heads", kCount, facts.heads);
  if (facts.heads % spec.kv_heads != 0) {
    config.refuse("num_key_value_heads",
                  fmt::format("it must divide num_attention_heads, which is {}", facts.heads));
  }
  spec.head_dim = rotated_width(config, "head_dim", default_head_dim);
  spec.softmax_scale = 1 / std::sqrt(static_cast<float>(spec.head_dim));
  spec.rope = read_rope(config, spec.head_dim);
  return spec;
}

MlaSpec read_mla(const Config& config) {
  MlaSpec spec;
  spec.query_rank = config.integer("q_lora_rank", {0, kWidth.most}, 0);
  spec.latent_dim = config.integer("kv_lora_rank", kWidth);
  spec.nope_dim = config.integer("qk_nope_head_dim", kCount);
  spec.rope_dim = rotated_width(config, "qk_rope_head_dim", std::nullopt);
  spec.value_dim = config.integer("v_head_dim", kCount);
  spec.rope = read_rope(config, spec.rope_dim);
  spec.rope.adjacent_pairs = config.flag("rope_interleave", false);
  spec.softmax_scale =
      spec.rope.yarn_softmax_factor / std::sqrt(static_cast<float>(spec.nope_dim + spec.rope_dim));
  return spec;
}

BufferId selection_entering(ShardBuilder& builder, int64_t layer) {
  const auto* mla = std::get_if<MlaSpec>(&builder.model.attention);
  const bool shares =
      mla != nullptr && mla->indexer && mla->indexer->sharing_layers.contains(layer);
  if (!shares || share_of(builder).heads.empty()) return {};
  return selection_buffer(builder, *mla->indexer);
}

void build_attention(ShardBuilder& builder, BufferId in, BufferId out) {
  const HeadShare share = share_of(builder);
  if (share.heads.empty()) {
    builder.add("attention.zero", op::Zero{out});
  } else {
    std::visit([&](const auto& spec) { attend(builder, spec, share, in, out); },
               builder.model.attention);
  }
  builder.sum_over_lane("attention.reduce", out);
}

}  // namespace lockstep
