// Times the CUDA products, routing and sampling, each op alone.
// Usage: kernel_bench [TEXT...]   Runs the cases whose names contain any TEXT.

#include <numeric>
#include <set>
#include <utility>

#include "cases.h"

namespace lockstep {
namespace {

constexpr int32_t kV3Hidden = 7168;

// A rank's part of a layer of experts. Each token chooses `top_k` of `count`.
struct ExpertOutputs {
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
std::vector<int32_t> choices_of(const ExpertOutputs& mixture, int32_t rows) {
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

// Bytes are those of the weights, the input and a bfloat16 output, as DeepGEMM counts them.
Cost product_cost(DType dtype, double rows, double n, double k, double matrices = 1) {
  return {size_of(dtype) * (matrices * n + rows) * k + 2 * rows * n, 2 * rows * n * k};
}

Result time_linear(int32_t rows, int32_t n, int32_t k) {
  Layers layers(load_of(rows));
  const BufferId in = layers.activation(k);
  const BufferId out = layers.activation(n);
  return {"gemm", {product_cost(DType::kF8E4M3, rows, n, k)}, layers.time(1.0 * n * k, [&] {
            return op::Linear{in, layers.fp8_weight(n, k), out};
          })};
}

// The kernel runs twice: for gate and up, and for down.
Result time_experts(int32_t rows, const ExpertOutputs& m) {
  Layers layers(load_of(rows));
  const std::vector<int32_t> choices = choices_of(m, rows);
  op::Experts op{.in = layers.activation(m.hidden),
                 .experts = layers.ids(m.top_k, choices),
                 .weights = layers.activation(m.top_k, DType::kF32),
                 .out = layers.activation(m.hidden),
                 .count = m.count};
  const auto mlp = [&](int64_t count, int64_t width) {
    return op::MlpWeights{matrix(layers, m.dtype, count * 2 * width, m.hidden),
                          matrix(layers, m.dtype, count * m.hidden, width)};
  };
  const int32_t shared = m.shared_width / m.width;  // As so many more experts.
  const auto touched =
      static_cast<int32_t>(std::set(choices.begin(), choices.end()).size()) + shared;
  const int32_t places = rows * (m.top_k + shared);
  return {"gemm",
          {product_cost(m.dtype, places, 2 * m.width, m.hidden, touched),
           product_cost(m.dtype, places, m.hidden, m.width, touched)},
          layers.time(3.0 * size_of(m.dtype) * m.hidden * m.width * touched, [&] {
            op.routed = mlp(m.count, m.width);
            if (shared > 0) op.shared = mlp(1, m.shared_width);
            return op;
          })};
}

// V3's router.
Result time_route(int32_t rows) {
  constexpr int32_t kExperts = 256;
  constexpr int32_t kTopK = 8;
  Layers layers(load_of(rows));
  op::Route op{.in = layers.activation(kV3Hidden),
               .bias = layers.weight(1, kExperts),
               .experts = layers.activation(kTopK, DType::kI32, 0),
               .weights = layers.activation(kTopK, DType::kF32),
               .scoring = op::Scoring::kSigmoid,
               .groups = 8,
               .groups_kept = 4,
               .group_top = 2,
               .renormalise = true};
  const Cost cost = product_cost(DType::kBF16, rows, kExperts, kV3Hidden);
  return {"gemm", {cost}, layers.time(cost.bytes, [&] {
            op.weight = layers.weight(kExperts, kV3Hidden);
            return op;
          })};
}

Result time_sample(int32_t rows, SampleRow settings) {
  constexpr int32_t kVocabSize = 102'400;
  Layers layers({.sequences = rows});
  for (SampleRow& row : layers.samples()) {
    settings.noise_key = row.noise_key;
    row = settings;
  }
  const BufferId out = layers.activation(1, DType::kI32, 0);
  const double bytes = 4.0 * rows * kVocabSize;
  return {"sample_kernel", {{bytes}}, layers.time(bytes, [&] {
            return op::Sample{layers.activation(kVocabSize, DType::kF32), out, 1, kVocabSize};
          })};
}

// DeepSeek-V3's shapes: whole matrices and experts, then experts sliced 8 ways. Then V2-Lite's.
void add_products(std::vector<Case>& cases) {
  for (const int32_t rows : {1, 64, 128, 4096}) {
    for (const auto& shape : {std::pair{2112, 7168},
                              {24'576, 1536},
                              {32'768, 512},
                              {7168, 16'384},
                              {4096, 7168},
                              {7168, 2048}}) {
      cases.push_back({fmt::format("gemm fp8 linear {} x {} x {}", rows, shape.first, shape.second),
                       [=] { return time_linear(rows, shape.first, shape.second); }});
    }
  }
  const auto add_experts = [&](int32_t rows, const ExpertOutputs& m) {
    cases.push_back(
        {fmt::format("gemm {} experts {} x {} of {} x {}", m.dtype == DType::kBF16 ? "bf16" : "fp8",
                     rows, m.top_k, m.count, m.width),
         [=] { return time_experts(rows, m); }});
  };
  for (const auto& [rows, count] :
       {std::pair{8, 8}, {256, 8}, {1024, 1}, {1024, 2}, {1024, 4}, {32'768, 4}, {32'768, 8}}) {
    add_experts(rows, {.hidden = kV3Hidden, .width = 2048, .count = count});
  }
  for (const int32_t rows : {1, 16, 128, 8192}) {
    add_experts(rows, {DType::kF8E4M3, kV3Hidden, 256, 256, 8, 256});
  }
  for (const int32_t rows : {1, 16, 64, 256, 2048}) {
    add_experts(rows, {DType::kBF16, 2048, 1408, 64, 6, 2816});
  }
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  add_products(cases);
  for (const int32_t rows : {1, 16, 32, 64, 128}) {
    cases.push_back({fmt::format("route {} rows", rows), [=] { return time_route(rows); }});
  }
  for (const int32_t rows : {1, 256}) {
    const auto add_sample = [&](const char* name, const SampleRow& settings) {
      cases.push_back({fmt::format("sample {} rows, {}", rows, name),
                       [=] { return time_sample(rows, settings); }});
    };
    add_sample("greedy", {});
    add_sample("temperature", {.temperature = 1});
    add_sample("top-p", {.temperature = 1, .top_p = 0.9F});
    add_sample("top-k and top-p", {.temperature = 1, .top_k = 50, .top_p = 0.9F});
    add_sample("5 logprobs", {.top_logprobs = 5});
  }
  return cases;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::run_cases(lockstep::all_cases(), argc, argv);
}
