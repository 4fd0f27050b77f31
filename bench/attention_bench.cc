// Times attention and the indexer on CUDA, at the shapes of one rank of DeepSeek-V2-Lite, V3 or
// V3.2. Usage: attention_bench [TEXT...]   Runs the cases whose names contain any TEXT.

#include "cases.h"

namespace lockstep {
namespace {

constexpr int32_t kLatent = 512;
constexpr int32_t kRope = 64;
constexpr int32_t kHeadDim = 128;
constexpr int32_t kIndexHeads = 64;
constexpr int32_t kTopK = 2048;

const char* attention_kernel(bool absorbed) {
  return absorbed ? "decode_kernel" : "prompt_kernel";
}

// With a scale for each 128 values in FP8.
double cached_bytes(DType cache, int32_t values) {
  return cache == DType::kF8E4M3 ? values * (1 + 4.0 / 128) : 2.0 * values;
}

// A random position from each of kTopK equal stretches of what a token sees.
std::vector<int32_t> spread_selection(const Load& load) {
  std::vector<int32_t> positions;
  for (int32_t token = 0; token < load.tokens(); ++token) {
    const int32_t visible = load.context - load.length + token % load.length + 1;
    for (int32_t i = 0; i < kTopK; ++i) {
      const Range stretch = split(visible, kTopK, i);
      positions.push_back(
          static_cast<int32_t>(stretch.begin + random_bits(token, i) % stretch.size()));
    }
  }
  return positions;
}

// Operations are those of scores and values alone: over expanded keys for a dense prompt, and
// otherwise over the latents. Bytes are those of the cache, the queries and the output, as FlashMLA
// counts them. With `sparse`, every token must see at least kTopK positions.
Result time_mla(int32_t heads, DType cache, const Load& load, bool sparse) {
  Layers layers(load);
  op::MlaAttention op{.q = layers.activation(int64_t{heads} * (kHeadDim + kRope)),
                      .kv = layers.activation(kLatent + kRope),
                      .kv_norm = layers.weight(1, kLatent),
                      .out = layers.activation(int64_t{heads} * kHeadDim),
                      .rope = {layers.weight(1, kRope / 2), 1, true},
                      .heads = heads,
                      .nope_dim = kHeadDim,
                      .rope_dim = kRope,
                      .value_dim = kHeadDim,
                      .latent_dim = kLatent,
                      .softmax_scale = 0.135F,
                      .epsilon = 1e-6F};
  if (sparse) op.selection = layers.ids(kTopK, spread_selection(load));
  const bool fp8 = cache == DType::kF8E4M3;
  const double row_bytes = cached_bytes(cache, kLatent) + cached_bytes(DType::kBF16, kRope);
  const double pairs = sparse ? 1.0 * load.tokens() * kTopK : load.pairs();
  const bool absorbed = sparse || load.length == 1;
  const int32_t widths = 2 * (absorbed ? kLatent : kHeadDim) + kRope;
  const double bytes =
      std::min(pairs, load.cached_tokens()) * row_bytes + 2.0 * load.tokens() * heads * widths;
  return {attention_kernel(absorbed),
          {{bytes, pairs * 2 * heads * widths}},
          layers.time(load.length == 1 ? load.cached_tokens() * row_bytes : HUGE_VAL, [&] {
            op.kv_up = layers.weight(int64_t{heads} * 2 * kHeadDim, kLatent);
            op.cache = layers.plane(kLatent + (fp8 ? 0 : kRope), cache);
            if (fp8) op.rope_cache = layers.plane(kRope);
            return op;
          })};
}

Result time_gqa(int32_t heads, int32_t kv_heads, int32_t head_dim, const Load& load) {
  Layers layers(load);
  op::GqaAttention op{.qkv = layers.activation(int64_t{heads + 2 * kv_heads} * head_dim),
                      .out = layers.activation(int64_t{heads} * head_dim),
                      .rope = {layers.weight(1, head_dim / 2)},
                      .heads = heads,
                      .kv_heads = kv_heads,
                      .head_dim = head_dim,
                      .softmax_scale = 0.1F};
  const double bytes = 4 * head_dim * (load.cached_tokens() * kv_heads + load.tokens() * heads);
  return {attention_kernel(load.length == 1),
          {{bytes, load.pairs() * 4 * heads * head_dim}},
          layers.time(bytes, [&] {
            op.cache = layers.plane(int64_t{2} * kv_heads * head_dim);
            return op;
          })};
}

Result time_indexer(DType cache, const Load& load) {
  Layers layers(load);
  op::Indexer op{.q = layers.activation(int64_t{kIndexHeads} * kHeadDim),
                 .k = layers.activation(kHeadDim),
                 .head_weights = layers.activation(kIndexHeads, DType::kF32),
                 .k_norm = layers.weight(1, kHeadDim),
                 .k_bias = layers.weight(1, kHeadDim),
                 .selection = layers.activation(kTopK, DType::kI32, 0),
                 .rope = {layers.weight(1, kRope / 2)},
                 .heads = kIndexHeads,
                 .head_dim = kHeadDim,
                 .scale = 0.011F,
                 .epsilon = 1e-6F};
  const double bytes = load.cached_tokens() * cached_bytes(cache, kHeadDim);
  return {"score_kernel",
          {{bytes, load.pairs() * 2 * kIndexHeads * kHeadDim}},
          layers.time(load.length == 1 ? bytes : HUGE_VAL, [&] {
            op.cache = layers.plane(kHeadDim, cache);
            return op;
          })};
}

std::string describe(const Load& load) {
  if (load.length == 1) return fmt::format("decode {} x {}", load.sequences, load.context);
  return fmt::format("prompt {} of {}", load.length, load.context);
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  const auto add_mla = [&](bool sparse, std::initializer_list<Load> loads) {
    for (const int32_t heads : {16, 128}) {
      for (const DType cache : {DType::kBF16, DType::kF8E4M3}) {
        for (const Load& load : loads) {
          cases.push_back({fmt::format("{} {} heads {} {}", sparse ? "sparse" : "dense", heads,
                                       cache == DType::kBF16 ? "bf16" : "fp8", describe(load)),
                           [=] { return time_mla(heads, cache, load, sparse); }});
        }
      }
    }
  };
  add_mla(false,
          {{1, 1, 131'072}, {128, 1, 4096}, {128, 1, 16'384}, {1, 4096, 4096}, {1, 4096, 32'768}});
  add_mla(true, {{1, 1, 131'072}, {128, 1, 32'768}, {1, 4096, 8192}, {1, 4096, 131'072}});
  for (const Load& load : {Load{1, 1, 131'072}, Load{128, 1, 8192}, Load{32, 1, 131'072},
                           Load{1, 4096, 8192}, Load{1, 2048, 131'072}}) {
    cases.push_back(
        {"indexer bf16 " + describe(load), [=] { return time_indexer(DType::kBF16, load); }});
    cases.push_back(
        {"indexer fp8 " + describe(load), [=] { return time_indexer(DType::kF8E4M3, load); }});
  }
  for (const Load& load :
       {Load{1, 1, 576}, Load{16, 1, 576}, Load{256, 1, 576}, Load{1, 2048, 2048}}) {
    cases.push_back(
        {"v2-lite " + describe(load), [=] { return time_mla(16, DType::kBF16, load, false); }});
  }
  for (const Load& load : {Load{1, 1, 576}, Load{128, 1, 4096}, Load{1, 4096, 4096}}) {
    cases.push_back({"gqa 9/3 x 64 " + describe(load), [=] { return time_gqa(9, 3, 64, load); }});
    cases.push_back(
        {"gqa 32/4 x 128 " + describe(load), [=] { return time_gqa(32, 4, 128, load); }});
  }
  return cases;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::run_cases(lockstep::all_cases(), argc, argv);
}
