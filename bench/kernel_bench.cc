// Times the CUDA attention and sampling ops, each alone, through the Backend interface.
// Usage: kernel_bench [TEXT]   Runs the cases whose names contain TEXT.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "base/error.h"
#include "base/random.h"
#include "base/range.h"

namespace lockstep {
namespace {

constexpr int32_t kPageSize = 64;
constexpr int32_t kLatent = 512;
constexpr int32_t kRope = 64;
constexpr int32_t kHeadDim = 128;

// `sequences` of `length` new tokens each, which end at `context`.
struct Load {
  int32_t sequences = 1;
  int32_t length = 1;
  int32_t context = 1;

  int32_t tokens() const { return sequences * length; }
  double cached_tokens() const { return 1.0 * sequences * context; }
  // Pairs of a query and a key that it sees.
  double pairs() const { return tokens() * (context - (length - 1) / 2.0); }
};

Batch make_batch(const Load& load) {
  const auto pages = static_cast<int32_t>(ceil_div(load.context, kPageSize));
  Batch batch{.shape_class = load.length == 1 ? ShapeClass::kDecode : ShapeClass::kMixed,
              .extents = {load.tokens(), load.sequences, load.tokens()},
              .tokens = std::vector<Token>(load.tokens()),
              .pages = std::vector<int32_t>(load.sequences * pages)};
  std::iota(batch.pages.begin(), batch.pages.end(), 0);
  std::sort(batch.pages.begin(), batch.pages.end(),
            [](int32_t a, int32_t b) { return mix_bits(a) < mix_bits(b); });
  for (int32_t s = 0; s < load.sequences; ++s) {
    batch.sequences.push_back({s * load.length, load.length, load.context, s * pages});
    batch.samples.push_back({.noise_key = sampling_key(s, 0)});
    for (int32_t position = load.context - load.length; position < load.context; ++position) {
      const int64_t page = batch.pages[s * pages + position / kPageSize];
      batch.positions.push_back(position);
      batch.cache_rows.push_back(page * kPageSize + position % kPageSize);
    }
  }
  return batch;
}

// A Program of one op, repeated as a model's layers repeat it, on random data.
class Layers {
 public:
  explicit Layers(const Load& load) : load_(load), batch_(make_batch(load)) {}

  BufferId weight(int64_t rows, int64_t cols) {
    return add({"weight", Storage::kWeight, rows == 1 ? DType::kF32 : DType::kBF16, Rows::kFixed,
                rows, cols},
               rows == 1 ? 1 : 1 / std::sqrt(static_cast<float>(cols)));
  }
  BufferId activation(int64_t cols, DType dtype = DType::kBF16, float deviation = 1) {
    return add({"activation", Storage::kActivation, dtype, Rows::kTokens, load_.tokens(), cols},
               deviation);
  }
  BufferId plane(int64_t cols) {
    return add({"cache", Storage::kPlane, DType::kBF16, Rows::kFixed, 0, cols}, 1);
  }
  std::vector<SampleRow>& samples() { return batch_.samples; }

  // The median over several steps. Layers own their data, and enough of them overflow L2.
  double seconds_each(double bytes_each, const std::function<op::Any()>& make_op) {
    const int layers = static_cast<int>(std::clamp(2e9 / bytes_each, 4.0, 54.0));
    for (int layer = 0; layer < layers; ++layer) program_.add("op", make_op());
    const std::unique_ptr<Backend> backend = start();
    std::vector<double> seconds;
    submit(*backend);
    for (int step = 0; step < 9; ++step) {
      const Clock::time_point start = Clock::now();
      submit(*backend);
      collect(*backend);
      seconds.push_back(seconds_since(start));
    }
    collect(*backend);
    std::sort(seconds.begin(), seconds.end());
    return seconds[seconds.size() / 2] / layers;
  }

 private:
  struct alignas(4096) ProgressPage : Progress {};

  BufferId add(Buffer buffer, float deviation) {
    deviations_.push_back(deviation);
    return program_.add(std::move(buffer));
  }

  std::unique_ptr<Backend> start() {
    std::unique_ptr<Backend> backend = make_cuda_backend({.progress = &progress_});
    backend->bind(program_, {.page_size = kPageSize,
                             .context_length = load_.context,
                             .max_running = load_.sequences,
                             .max_step_tokens = load_.tokens(),
                             .max_samples = load_.sequences});
    const int64_t pages = std::ssize(batch_.pages);
    backend->allocate_pages(pages);
    for (BufferId id{0}; id.value < std::ssize(deviations_); ++id.value) {
      const Buffer& buffer = program_[id];
      if (deviations_[id.value] == 0) continue;
      const int64_t rows = buffer.storage == Storage::kPlane ? pages * kPageSize : buffer.capacity;
      backend->fill_random(
          {id, 0, rows, buffer.cols},
          {.key = mix_bits(id.value), .stride = buffer.cols, .deviation = deviations_[id.value]});
    }
    backend->finish_loading();
    return backend;
  }

  void submit(Backend& backend) {
    const auto enqueue_ops = [&] {
      for (int32_t op = 0; op < std::ssize(program_.ops); ++op) backend.enqueue(op);
    };
    ++batch_.step;
    backend.begin_step(batch_);
    if (batch_.shape_class == ShapeClass::kDecode) {
      if (batch_.step == 1) backend.capture(load_.sequences, enqueue_ops);
      backend.replay(load_.sequences);
    } else {
      enqueue_ops();
    }
    backend.end_step();
  }

  static void collect(Backend& backend) {
    if (!backend.collect(Milliseconds(10'000))) fail(ErrorKind::kSystem, "a step did not end");
  }

  ProgressPage progress_;
  Load load_;
  Batch batch_;
  Program program_;
  std::vector<float> deviations_;  // One for each buffer; 0 leaves it as it is.
};

class Report {
 public:
  explicit Report(std::string filter) : filter_(std::move(filter)) {}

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

void run(const Report& report) {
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
    lockstep::run(lockstep::Report(argc > 1 ? argv[1] : ""));
  } catch (const lockstep::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
