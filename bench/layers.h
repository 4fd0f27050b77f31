#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <thread>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "base/error.h"
#include "base/random.h"
#include "base/range.h"
#include "kernel_clock.h"

// Times one op on the GPU, through the Backend interface.
namespace lockstep {

inline constexpr int32_t kPageSize = 64;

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

inline Batch make_batch(const Load& load) {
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

struct Timing {
  double seconds = 0;            // Of the whole op, among others as in a model.
  std::vector<Launch> launches;  // Its kernels, each by itself.
};

// A Program of one op, repeated as a model's layers repeat it, on random data.
class Layers {
 public:
  explicit Layers(const Load& load) : load_(load), batch_(make_batch(load)) {}

  BufferId weight(int64_t rows, int64_t cols) {
    return add({"weight", Storage::kWeight, rows == 1 ? DType::kF32 : DType::kBF16, Rows::kFixed,
                rows, cols},
               rows == 1 ? 1 : 1 / std::sqrt(static_cast<float>(cols)));
  }
  BufferId fp8_weight(int64_t rows, int64_t cols) {
    constexpr int32_t kBlock = 128;
    constexpr float kDeviation = 100;  // Trained weights fill E4M3's range too.
    const BufferId scales = add({"scales", Storage::kWeight, DType::kF32, Rows::kFixed,
                                 ceil_div(rows, kBlock), ceil_div(cols, kBlock)},
                                1 / (kDeviation * std::sqrt(static_cast<float>(cols))));
    return add(
        {"weight", Storage::kWeight, DType::kF8E4M3, Rows::kFixed, rows, cols, scales, kBlockFp8},
        kDeviation);
  }
  // `values` has `cols` for each token.
  BufferId ids(int64_t cols, std::vector<int32_t> values) {
    const BufferId id = activation(cols, DType::kI32, 0);
    ids_[id.value] = std::move(values);
    return id;
  }
  BufferId activation(int64_t cols, DType dtype = DType::kBF16, float deviation = 1) {
    return add({"activation", Storage::kActivation, dtype, Rows::kTokens, load_.tokens(), cols},
               deviation);
  }
  BufferId plane(int64_t cols, DType dtype = DType::kBF16, int32_t block_cols = 128) {
    if (dtype != DType::kF8E4M3) {
      return add({"cache", Storage::kPlane, dtype, Rows::kFixed, 0, cols}, 1);
    }
    const BufferId scales = add(
        {"scales", Storage::kPlane, DType::kF32, Rows::kFixed, 0, cols / block_cols}, 0, 0x1p-7F);
    return add({"cache",
                Storage::kPlane,
                dtype,
                Rows::kFixed,
                0,
                cols,
                scales,
                {Element::kE4M3, 1, block_cols}},
               128);
  }
  std::vector<SampleRow>& samples() { return batch_.samples; }

  // Gives medians. Layers own their data, and enough of them overflow L2.
  Timing time(double bytes_each, const std::function<op::Any()>& make_op) {
    const int layers = static_cast<int>(std::clamp(2e9 / bytes_each, 4.0, 54.0));
    for (int layer = 0; layer < layers; ++layer) program_.add("op", make_op());
    const std::unique_ptr<Backend> backend = start();
    std::vector<Launch> launches = time_kernels(*backend);
    const double step_seconds = time_steps(*backend);
    // A long load lowers the GPU's clock, which the next case should not inherit.
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(0.5, 30 * step_seconds)));
    return {step_seconds / layers, std::move(launches)};
  }

 private:
  struct alignas(4096) ProgressPage : Progress {};

  static double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
  }

  std::vector<Launch> time_kernels(Backend& backend) {
    constexpr int32_t kSamples = 11;
    const KernelClock clock;
    const int32_t layers = std::min<int32_t>(kSamples, std::ssize(program_.ops));
    const auto steps = static_cast<int32_t>(ceil_div(kSamples, layers));
    for (int32_t step = 0; step < steps; ++step) {
      submit(backend, [&] { enqueue(backend, layers); });
      collect(backend);
    }
    std::vector<Launch> all = KernelClock::take();
    std::erase_if(all, [](const Launch& launch) { return launch.kernel == "copy_spans"; });
    std::vector<Launch> launches(all.begin(), all.begin() + std::ssize(all) / (steps * layers));
    for (size_t i = 0; i < launches.size(); ++i) {
      std::vector<double> seconds;
      for (size_t j = i; j < all.size(); j += launches.size()) seconds.push_back(all[j].seconds);
      launches[i].seconds = median(seconds);
    }
    return launches;
  }

  // With two steps in flight, and decoding from a graph.
  double time_steps(Backend& backend) {
    const auto enqueue_all = [&] { enqueue(backend, static_cast<int32_t>(program_.ops.size())); };
    bool captured = false;
    const auto run_step = [&] {
      if (batch_.shape_class != ShapeClass::kDecode) return enqueue_all();
      if (!std::exchange(captured, true)) backend.capture(load_.sequences, enqueue_all);
      backend.replay(load_.sequences);
    };
    std::vector<double> seconds;
    submit(backend, run_step);
    for (int step = 0; step < 9; ++step) {
      const Clock::time_point start = Clock::now();
      submit(backend, run_step);
      collect(backend);
      seconds.push_back(seconds_since(start));
    }
    collect(backend);
    return median(seconds);
  }

  BufferId add(Buffer buffer, float deviation, float mean = 0) {
    contents_.push_back({.key = mix_bits(contents_.size()),
                         .stride = buffer.cols,
                         .mean = mean,
                         .deviation = deviation});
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
    for (BufferId id{0}; id.value < std::ssize(contents_); ++id.value) {
      const Buffer& buffer = program_[id];
      if (const auto given = ids_.find(id.value); given != ids_.end()) {
        backend->write({id, 0, buffer.capacity, buffer.cols}, given->second.data());
      }
      const RandomValues& values = contents_[id.value];
      if (values.mean == 0 && values.deviation == 0) continue;
      const int64_t rows = buffer.storage == Storage::kPlane ? pages * kPageSize : buffer.capacity;
      backend->fill_random({id, 0, rows, buffer.cols}, values);
    }
    backend->finish_loading();
    return backend;
  }

  static void enqueue(Backend& backend, int32_t ops) {
    for (int32_t op = 0; op < ops; ++op) backend.enqueue(op);
  }

  void submit(Backend& backend, const std::function<void()>& run_step) {
    ++batch_.step;
    backend.begin_step(batch_);
    run_step();
    backend.end_step();
  }

  static void collect(Backend& backend) {
    if (!backend.collect(Milliseconds(10'000))) fail(ErrorKind::kSystem, "a step did not end");
  }

  ProgressPage progress_;
  Load load_;
  Batch batch_;
  Program program_;
  std::vector<RandomValues> contents_;           // One for each buffer; zeros leave it as it is.
  std::map<int32_t, std::vector<int32_t>> ids_;  // By buffer.
};

}  // namespace lockstep
