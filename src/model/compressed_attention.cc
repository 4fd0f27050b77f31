#include "model/compressed_attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

// The windows' vectors, and the pending rows of compressors whose blocks do not overlap.
constexpr int32_t kRecentGroup = 1;
// The pending rows of the others: wide, but needed only for two small blocks.
constexpr int32_t kOverlapGroup = 2;

constexpr uint32_t kLargestWindowPage = 16;
constexpr int32_t kCudaPageTokens = 256;
constexpr int32_t kVectorScaleCols = 64;  // As the model was trained.

// One rank's heads in one layer.
class CompressedLayer {
 public:
  CompressedLayer(ShardBuilder& builder, const CompressedAttentionSpec& spec,
                  const CompressionSpec& compression, Range groups)
      : builder_(builder),
        facts_(builder.model.facts),
        spec_(spec),
        compression_(compression),
        rope_(compression.ratio > 0 ? spec.compressed_rope : spec.window_rope),
        groups_(groups),
        heads_(scaled(groups, facts_.heads / spec.output_groups)) {}

  void build(BufferId in, BufferId out) {
    const int64_t dim = spec_.head_dim;
    const BufferId fused =
        builder_.project("attention.qkv", in,
                         builder_.stack("self_attn.qkv", facts_.hidden,
                                        {whole("self_attn.q_a_proj.weight", spec_.query_rank),
                                         whole("self_attn.kv_proj.weight", dim)}));
    // Products of the same input follow one another, so that a backend can run them together.
    const BufferId pairs = compression_.ratio > 0 ? project_pairs(in) : BufferId{};
    const BufferId low_rank =
        builder_.activation("attention.q_norm", Rows::kTokens, spec_.query_rank);
    builder_.add("attention.q_norm",
                 op::Norm{fused, builder_.norm("self_attn.q_a_norm.weight", spec_.query_rank),
                          low_rank, builder_.model.epsilon});
    op::CompressedAttention attention{
        .q = queries("attention.q", low_rank,
                     {"self_attn.q_b_proj.weight", facts_.heads * dim, scaled(heads_, dim)}),
        .kv = fused,
        .kv_norm = builder_.norm("self_attn.kv_norm.weight", dim),
        .sinks = builder_.float_vector("self_attn.sinks", facts_.heads, heads_, 0, 1),
        .recent = compression_.stored_window ? *compression_.stored_window
                                             : vectors("window", kRecentGroup, 1),
        .out = builder_.activation("attention.heads", Rows::kTokens, heads_.size() * dim),
        .rope = builder_.rope(rope_),
        .kv_column = spec_.query_rank,
        .heads = static_cast<int32_t>(heads_.size()),
        .head_dim = spec_.head_dim,
        .window = spec_.window,
        .softmax_scale = 1 / std::sqrt(static_cast<float>(dim)),
        .epsilon = builder_.model.epsilon};
    if (compression_.stored_window) attention.use = op::WindowUse::kBlock;
    if (compression_.ratio > 0) {
      attention.compressor = compressor(kCompressor, "pending", pairs, dim, 0);
      attention.entries = vectors("entries", 0, compression_.ratio);
      if (compression_.sparse) attention.selection = select(low_rank, pairs);
    }
    builder_.add("attention.attend", attention);
    project_output(attention.out, out);
  }

  op::VectorCache store(BufferId states) {
    const TensorRows rows = whole("self_attn.kv_proj.weight", spec_.head_dim);
    const op::CompressedAttention op{
        .kv = builder_.project("window.kv", states,
                               builder_.stack(rows.tensor, facts_.hidden, {rows})),
        .kv_norm = builder_.norm("self_attn.kv_norm.weight", spec_.head_dim),
        .recent = vectors("window", kRecentGroup, 1),
        .rope = builder_.rope(rope_),
        .head_dim = spec_.head_dim,
        .epsilon = builder_.model.epsilon,
        .use = op::WindowUse::kStoreOnly};
    builder_.add("window.store", op);
    return op.recent;
  }

 private:
  static constexpr const char* kCompressor = "self_attn.compressor.";
  static constexpr const char* kIndexer = "self_attn.compressor.indexer.";

  // Of a token's values in a compressor, and of its gates.
  int64_t width_of(int64_t entry_dim) const {
    return compression_.sparse ? 2 * entry_dim : entry_dim;
  }

  BufferId queries(std::string_view name, BufferId low_rank, const TensorRows& rows) {
    return builder_.project(name, low_rank, builder_.stack(rows.tensor, spec_.query_rank, {rows}));
  }

  // In one product: the compressor's values and gates, the indexer's, and its heads' weights.
  BufferId project_pairs(BufferId in) {
    std::vector<TensorRows> parts;
    const auto add_pair = [&](const std::string& module, int64_t entry_dim) {
      parts.push_back(whole(module + "kv_proj.weight", width_of(entry_dim)));
      parts.push_back(whole(module + "gate_proj.weight", width_of(entry_dim)));
    };
    add_pair(kCompressor, spec_.head_dim);
    if (compression_.sparse) {
      add_pair(kIndexer, spec_.indexer.head_dim);
      parts.push_back(
          whole(std::string(kIndexer) + "scorer.weights_proj.weight", spec_.indexer.heads));
    }
    const BufferId weight = builder_.exact_stack("self_attn.compressors", parts);
    const BufferId pairs =
        builder_.activation(compression_.sparse ? "attention.sparse_pairs" : "attention.pairs",
                            Rows::kTokens, builder_.program()[weight].capacity, DType::kF32);
    builder_.add("attention.compressors", op::Linear{in, weight, pairs});
    return pairs;
  }

  op::Compressor compressor(const std::string& module, std::string_view plane, BufferId pairs,
                            int64_t entry_dim, int64_t column) {
    const int64_t width = width_of(entry_dim);
    return {
        .in = pairs,
        .bias = builder_.float_matrix(module + "position_bias", compression_.ratio, width, 0.5F),
        .norm = builder_.norm(module + "kv_norm.weight", entry_dim),
        .pending = builder_.place_plane(builder_.plane(plane, {0, 2 * width}, 1, DType::kF32),
                                        compression_.sparse ? kOverlapGroup : kRecentGroup),
        .column = static_cast<int32_t>(column)};
  }

  // FP8 leaves out the rotated dimensions, as the model's training did.
  op::VectorCache vectors(const std::string& name, int32_t cache_group, int32_t tokens_per_row) {
    const auto plane = [&](const std::string& full_name, int64_t cols, DType dtype) {
      return builder_.place_plane(builder_.plane(full_name, {0, cols}, 1, dtype, kVectorScaleCols),
                                  cache_group, tokens_per_row);
    };
    const DType dtype = builder_.layout.cache_dtype;
    if (dtype != DType::kF8E4M3) return {plane(name, spec_.head_dim, dtype)};
    const int64_t rotated = 2 * std::ssize(rope_.frequencies);
    return {plane(name, spec_.head_dim - rotated, dtype),
            plane(name + ".rotated", rotated, DType::kBF16)};
  }

  BufferId select(BufferId low_rank, BufferId pairs) {
    const IndexerSpec& spec = spec_.indexer;
    const int64_t query_cols = int64_t{spec.heads} * spec.head_dim;
    const int64_t column = 2 * width_of(spec_.head_dim);
    const op::CompressedIndexer indexer{
        .q = queries("indexer.q", low_rank,
                     whole(std::string(kIndexer) + "q_b_proj.weight", query_cols)),
        .keys = compressor(kIndexer, "indexer.pending", pairs, spec.head_dim, column),
        .cache = builder_.place_plane(builder_.plane("indexer.cache", {0, spec.head_dim}, 1,
                                                     builder_.layout.cache_dtype, kScaleBlock),
                                      0, compression_.ratio),
        .selection =
            builder_.activation("indexer.selection", Rows::kTokens, spec.top_k, DType::kI32),
        .rope = builder_.rope(rope_),
        .weights_column = static_cast<int32_t>(column + 2 * width_of(spec.head_dim)),
        .heads = spec.heads,
        .head_dim = spec.head_dim,
        .scale = 1 / std::sqrt(static_cast<float>(query_cols)),
        .epsilon = builder_.model.epsilon};
    builder_.add("indexer.select", indexer);
    return indexer.selection;
  }

  void project_output(BufferId heads, BufferId out) {
    const int64_t group_cols = int64_t{facts_.heads} / spec_.output_groups * spec_.head_dim;
    const TensorRows ranks{"self_attn.o_a_proj.weight",
                           int64_t{spec_.output_groups} * spec_.output_rank,
                           scaled(groups_, spec_.output_rank)};
    const BufferId low_rank = builder_.project("attention.groups", heads,
                                               builder_.stack(ranks.tensor, group_cols, {ranks}));
    const BufferId weight =
        builder_.output_columns("self_attn.o_b_proj.weight", ranks.total, ranks.rows);
    builder_.add("attention.output", op::Linear{low_rank, weight, out});
  }

  ShardBuilder& builder_;
  const ModelFacts& facts_;
  const CompressedAttentionSpec& spec_;
  CompressionSpec compression_;
  const RopeSpec& rope_;
  Range groups_;
  Range heads_;
};

Range groups_of(const ShardBuilder& builder, const CompressedAttentionSpec& spec) {
  return split(spec.output_groups, builder.layout.lane_width, builder.place.index);
}

}  // namespace

void describe_cache(const CompressedAttentionSpec& spec, std::span<const CompressionSpec> layers,
                    ModelFacts& facts) {
  int32_t recent = spec.window;
  int32_t overlapping = 0;
  for (const CompressionSpec& layer : layers) {
    if (layer.ratio == 0) continue;
    int32_t& reach = layer.sparse ? overlapping : recent;
    reach = std::max(reach, layer.sparse ? 2 * layer.ratio : layer.ratio);
    facts.page_multiple = std::lcm(facts.page_multiple, layer.ratio);
  }
  // A window seldom begins on a page, so its pages are a small part of it.
  const auto group_of = [](int32_t window, int32_t least_pages) {
    const uint32_t page = std::clamp<uint32_t>(window / least_pages, 1, kLargestWindowPage);
    return WindowGroup{static_cast<int32_t>(std::bit_floor(page)), window};
  };
  facts.windows = {group_of(recent, 4)};
  if (overlapping > 0) facts.windows.push_back(group_of(overlapping, 2));
  for (const WindowGroup& group : facts.windows) {
    facts.page_multiple = std::lcm(facts.page_multiple, group.page_size);
  }
  facts.cuda_page_size = round_up(kCudaPageTokens, facts.page_multiple);
}

void build_compressed_attention(ShardBuilder& builder, const CompressedAttentionSpec& spec,
                                const CompressionSpec& compression, BufferId in, BufferId out) {
  const Range groups = groups_of(builder, spec);
  if (groups.empty()) {
    builder.add("attention.zero", op::Zero{out});
  } else {
    CompressedLayer(builder, spec, compression, groups).build(in, out);
  }
  builder.sum_over_lane("attention.reduce", out);
}

op::VectorCache store_window(ShardBuilder& builder, const CompressedAttentionSpec& spec,
                             BufferId states) {
  const Range groups = groups_of(builder, spec);
  return groups.empty() ? op::VectorCache{}
                        : CompressedLayer(builder, spec, {}, groups).store(states);
}

}  // namespace lockstep
