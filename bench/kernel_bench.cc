// Times the CUDA products, attention and sampling, each op alone.
// Usage: kernel_bench [TEXT...]   Runs the cases whose names contain any TEXT.

#include <fmt/core.h>

#include <cstdio>
#include <functional>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "layers.h"

namespace lockstep {
namespace {

constexpr int32_t kLatent = 512;
constexpr int32_t kRope = 64;
constexpr int32_t kHeadDim = 128;

// A rank's part of a layer of experts. Each token chooses `top_k` of `count`.
struct Mixture {
  DType dtype = DType::kF8E4M3;
  int32_t hidden = 0;
  int32_t width = 0;
  int32_t count = 0;
  int32_t top_k = 1;
  int32_t shared_width = 0;
};

// Steps of a few rows decode, and run as a graph.
Load load_of(int32_t rows) {
  return rows <= 256 ? Load{rows, 1, 1} : Load{1, rows, rows};
}

BufferId matrix(Layers& layers, DType dtype, int64_t rows, int64_t cols) {
  return dtype == DType::kBF16 ? layers.weight(rows, cols) : layers.fp8_weight(rows, cols);
}

// With one choice each, the experts get equal shares. Otherwise the choices are random.
std::vector<int32_t> choices_of(const Mixture& mixture, int32_t rows) {
  std::vector<int32_t> order(mixture.count);
  std::iota(order.begin(), order.end(), 0);
  std::vector<int32_t> choices;
  for (int32_t row = 0; row < rows; ++row) {
    for (int32_t j = 0; j < mixture.top_k; ++j) {
      std::swap(order[j], order[j + random_bits(mix_bits(row), j) % (mixture.count - j)]);
      choices.push_back(mixture.top_k == 1 ? row % mixture.count : order[j]);
    }
  }
  return choices;
}

class Report {
 public:
  explicit Report(std::string filter) : filter_(std::move(filter)) {}

  // Bytes are those of the weights that are read. The time includes quantising the input.
  void linear(int32_t rows, int32_t n, int32_t k) const {
    Layers layers(load_of(rows));
    const BufferId in = layers.activation(k);
    const BufferId out = layers.activation(n);
    measure(fmt::format("gemm fp8 linear {} x {} x {}", rows, n, k), layers, 1.0 * n * k,
            2.0 * rows * n * k, [&] { return op::Linear{in, layers.fp8_weight(n, k), out}; });
  }

  // The time also includes grouping the choices and mixing the outputs.
  void experts(int32_t rows, const Mixture& m) const {
    Layers layers(load_of(rows));
    const std::vector<int32_t> choices = choices_of(m, rows);
    const auto touched = std::ssize(std::set(choices.begin(), choices.end()));
    op::Experts op{.in = layers.activation(m.hidden),
                   .experts = layers.ids(m.top_k, choices),
                   .weights = layers.activation(m.top_k, DType::kF32),
                   .out = layers.activation(m.hidden),
                   .count = m.count};
    const auto mlp = [&](int64_t count, int64_t width) {
      return op::MlpWeights{matrix(layers, m.dtype, count * 2 * width, m.hidden),
                            matrix(layers, m.dtype, count * m.hidden, width)};
    };
    measure(fmt::format("gemm {} experts {} x {} of {} x {}",
                        m.dtype == DType::kBF16 ? "bf16" : "fp8", rows, m.top_k, m.count, m.width),
            layers, 3.0 * size_of(m.dtype) * m.hidden * (touched * m.width + m.shared_width),
            6.0 * rows * m.hidden * (m.top_k * m.width + m.shared_width), [&] {
              op.routed = mlp(m.count, m.width);
              if (m.shared_width > 0) op.shared = mlp(1, m.shared_width);
              return op;
            });
  }

  // Bytes are those of the cache. Operations are those of scores and values alone: over the
  // latents when decoding, and over expanded keys for a prompt. The time is the whole op's.
  void mla(int32_t heads, const Load& load) const {
    Layers layers(load);
    const int32_t q_cols = heads * (kHeadDim + kRope);
    const BufferId in = layers.activation(q_cols + kLatent + kRope);
    const BufferId out = layers.activation(heads * kHeadDim);
    const op::Rope rope{layers.weight(1, kRope / 2), 1, true};
    const int widths = 2 * (load.length == 1 ? kLatent : kHeadDim) + kRope;
    measure(fmt::format("mla {}, {} heads", describe(load), heads), layers,
            load.cached_tokens() * 2 * (kLatent + kRope), load.pairs() * 2 * heads * widths, [&] {
              return op::MlaAttention{.q = in,
                                      .kv = in,
                                      .kv_norm = layers.weight(1, kLatent),
                                      .kv_up = layers.weight(heads * 2 * kHeadDim, kLatent),
                                      .cache = layers.plane(kLatent + kRope),
                                      .out = out,
                                      .rope = rope,
                                      .kv_column = q_cols,
                                      .heads = heads,
                                      .nope_dim = kHeadDim,
                                      .rope_dim = kRope,
                                      .value_dim = kHeadDim,
                                      .latent_dim = kLatent,
                                      .softmax_scale = 0.1F,
                                      .epsilon = 1e-6F};
            });
  }

  void gqa(int32_t heads, int32_t kv_heads, int32_t head_dim, const Load& load) const {
    Layers layers(load);
    const BufferId in = layers.activation((heads + 2 * kv_heads) * head_dim);
    const BufferId out = layers.activation(heads * head_dim);
    const op::Rope rope{layers.weight(1, head_dim / 2)};
    measure(fmt::format("gqa {}, {}/{} x {}", describe(load), heads, kv_heads, head_dim), layers,
            load.cached_tokens() * 4 * kv_heads * head_dim, load.pairs() * 4 * heads * head_dim,
            [&] {
              return op::GqaAttention{.qkv = in,
                                      .cache = layers.plane(2 * kv_heads * head_dim),
                                      .out = out,
                                      .rope = rope,
                                      .heads = heads,
                                      .kv_heads = kv_heads,
                                      .head_dim = head_dim,
                                      .softmax_scale = 0.1F};
            });
  }

  void sample(const std::string& name, int32_t rows, SampleRow settings) const {
    constexpr int32_t kVocabSize = 102'400;
    Layers layers({.sequences = rows});
    for (SampleRow& row : layers.samples()) {
      settings.noise_key = row.noise_key;
      row = settings;
    }
    const BufferId out = layers.activation(1, DType::kI32, 0);
    measure(fmt::format("sample {} rows, {}", rows, name), layers, 4.0 * rows * kVocabSize, 0, [&] {
      return op::Sample{layers.activation(kVocabSize, DType::kF32), out, 1, kVocabSize};
    });
  }

 private:
  static std::string describe(const Load& load) {
    return load.length == 1
               ? fmt::format("decode {} x {}", load.sequences, load.context)
               : fmt::format("prompt {} x {} of {}", load.sequences, load.length, load.context);
  }

  void measure(const std::string& name, Layers& layers, double bytes, double operations,
               const std::function<op::Any()>& make_op) const {
    if (name.find(filter_) == std::string::npos) return;
    const double seconds = layers.seconds_each(bytes, make_op);
    fmt::print("{:<44}{:9.1f} us{:7.0f} GB/s{:6.0f} TFLOP/s\n", name, seconds * 1e6,
               bytes / seconds / 1e9, operations / seconds / 1e12);
    std::fflush(stdout);
  }

  std::string filter_;
};

// DeepSeek-V3's shapes: whole matrices and experts, then experts sliced 8 ways. Then V2-Lite's.
void run_products(const Report& report) {
  for (const int32_t rows : {1, 64, 128, 4096}) {
    for (const auto& [n, k] : {std::pair{2112, 7168},
                               {24'576, 1536},
                               {32'768, 512},
                               {7168, 16'384},
                               {4096, 7168},
                               {7168, 2048}}) {
      report.linear(rows, n, k);
    }
  }
  for (const auto& [rows, count] :
       {std::pair{8, 8}, {256, 8}, {1024, 1}, {1024, 2}, {1024, 4}, {32'768, 4}, {32'768, 8}}) {
    report.experts(rows, {.hidden = 7168, .width = 2048, .count = count});
  }
  for (const int32_t rows : {1, 16, 128, 8192}) {
    report.experts(rows, {DType::kF8E4M3, 7168, 256, 256, 8, 256});
  }
  for (const int32_t rows : {1, 16, 64, 256, 2048}) {
    report.experts(rows, {DType::kBF16, 2048, 1408, 64, 6, 2816});
  }
}

void run(const Report& report) {
  run_products(report);
  for (const int32_t rows : {1, 4, 16, 64, 256}) report.mla(16, {rows, 1, 576});
  for (const int32_t heads : {16, 128}) {
    report.mla(heads, {1, 1, 32'768});
    report.mla(heads, {128, 1, 4096});
  }
  report.mla(16, {1, 2048, 2048});
  report.mla(16, {4, 512, 512});
  report.mla(16, {1, 2048, 32'768});
  report.mla(128, {1, 4096, 4096});
  for (const Load& load : {Load{1, 1, 576}, Load{128, 1, 4096}, Load{1, 4096, 4096}}) {
    report.gqa(9, 3, 64, load);
    report.gqa(32, 4, 128, load);
  }
  for (const int32_t rows : {1, 256}) {
    report.sample("greedy", rows, {});
    report.sample("temperature", rows, {.temperature = 1});
    report.sample("top-p", rows, {.temperature = 1, .top_p = 0.9F});
    report.sample("top-k and top-p", rows, {.temperature = 1, .top_k = 50, .top_p = 0.9F});
    report.sample("5 logprobs", rows, {.top_logprobs = 5});
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  try {
    if (argc == 1) lockstep::run(lockstep::Report(""));
    for (int i = 1; i < argc; ++i) lockstep::run(lockstep::Report(argv[i]));
  } catch (const lockstep::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
