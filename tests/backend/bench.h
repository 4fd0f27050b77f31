#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/reference.h"
#include "backend/work.h"

namespace lockstep::test {

// A device and the types on it. Every case runs on each.
struct Platform {
  std::string name;
  Device device = Device::kCpu;
  DType activations = DType::kF32;
  DType weights = DType::kF32;
  DType cache = DType::kF32;
  int32_t page_size = 16;
  int32_t threads = 1;
  int64_t disabled_targets =
      0;  // Instruction sets that the CPU must do without, as Highway's bits.
  bool bf16_products = false;
  int32_t multiprocessors = 0;  // As in BackendOptions.
  bool deterministic = false;
  bool native_fp4 = false;
  const cuda::Fp4Kernel* fp4_kernel = nullptr;  // As in BackendOptions.

  friend std::ostream& operator<<(std::ostream& out, const Platform& p) { return out << p.name; }
};

// Every type on the best instruction set, each lesser one that this processor has, and CUDA.
std::vector<Platform> platforms();
std::vector<Platform> platforms_on(Device device);

// The fixture of the op suite. It skips CUDA where there is no GPU.
class Ops : public ::testing::TestWithParam<Platform> {
 protected:
  void SetUp() override;
  // Only the CPU takes any dimensions.
  static bool on_cpu() { return GetParam().device == Device::kCpu; }
};

// For costly cases: one CPU platform, and CUDA.
class LargeOps : public Ops {};

// For what only the CUDA backend does.
class Cuda : public Ops {};

// The blocks of an FP8 matrix, each of which has a scale.
struct Blocks {
  int32_t rows = 128;
  int32_t cols = 128;
  float largest = 448;  // Of the stored values.
  ScaleFormat input_scale_format = ScaleFormat::kFloat32;
};

// Builds a small Program, runs steps of it on a backend and on the reference, and reports where
// they differ. Before each step it poisons all that the step should not read: outputs, rows past
// the extents, and cache rows that hold no token. Afterwards it checks that the poison is intact
// wherever the step should not write.
class Bench {
 public:
  // What an activation is to the test.
  enum class Role : uint8_t {
    kInput,    // Random, and the same at the start of every step.
    kOutput,   // Compared after the last op that writes it.
    kUpdated,  // Both.
    kScratch,  // Not compared, since a backend may overwrite it or fuse it away.
  };

  struct Spec {
    Rows rows = Rows::kTokens;
    std::optional<DType> dtype;  // The platform's activation type, unless set.
    int roundings = 0;           // Of the activation type on the way here; see Tolerance.
    int fp8_roundings = 0;       // Of activations, which only CUDA may quantise.
    int64_t capacity = 0;        // Unless set, what the steps need.
    int int8_roundings = 0;      // Of activations, which meet quantised weights.
  };

  // `label` names the case in failures. The limits are the least that hold every step.
  Bench(const Platform& platform, std::string label, const std::vector<Work>& steps,
        const Windows& windows = {});

  // Random weights that keep the size of what they multiply.
  BufferId matrix(int64_t rows, int64_t cols, Quantization quantization = Quantization::kNone);
  // Its scales differ by up to a factor of 4, so that a wrong one shows.
  BufferId fp8_matrix(int64_t rows, int64_t cols, const Blocks& blocks = {});
  BufferId four_bit_matrix(int64_t rows, int64_t cols, const WeightFormat& format);  // Likewise.
  BufferId vector(int64_t cols, float mean = 1, float deviation = 0.25F);
  // A weight that keeps its type on every platform.
  BufferId table(int64_t rows, int64_t cols, float deviation, DType dtype = DType::kF32);
  op::MlpWeights mlp(int64_t hidden, int64_t width, int64_t experts = 1);
  op::Rope rope(int64_t dimensions, float scale, bool adjacent_pairs);

  BufferId activation(Role role, std::string name, int64_t cols, const Spec& spec);
  BufferId input(int64_t cols, Rows rows = Rows::kTokens);
  BufferId output(int64_t cols, int roundings = 0, Rows rows = Rows::kTokens);
  // In the platform's cache type unless told. In FP8 it has a scale for each `block_cols` columns.
  BufferId plane(int64_t cols, int roundings, int32_t block_cols = 128,
                 std::optional<DType> dtype = {});
  // Makes a plane, with its scales, part of a window group, or gives it a row for each block.
  BufferId placed(BufferId plane, int32_t cache_group, int32_t tokens_per_row = 1);
  bool caches_fp8() const { return platform_.cache == DType::kF8E4M3; }
  // Multiplies some columns of the old tokens of every sequence.
  void magnify_cached(BufferId plane, Range columns, float factor);
  // Makes the old tokens of every sequence repeat after so many positions.
  void repeat_cached(BufferId plane, int64_t period) { entries_[plane.value].period = period; }
  BufferId state(std::string name, int64_t rows, int64_t cols);  // int32
  BufferId last_tokens(int64_t slots) { return state("last_tokens", slots, 1); }
  void add(std::string name, const op::Any& op, int32_t round = 0) {
    program_.ops.push_back({std::move(name), op, MicroBatch::kWhole, round});
  }

  // The values that a weight or state starts with, or that an input has in each step.
  Matrix& operator[](BufferId id) { return entries_[id.value].given; }
  const Buffer& buffer(BufferId id) const { return program_[id]; }
  std::vector<Batch>& batches() { return batches_; }
  Batch with_windows(Batch batch) const;  // Those of batches() have them already.

  // Runs every batch, and compares. With `replay`, they all use a graph captured on the first.
  void check_all(bool replay = false);
  StepOutput check(const Batch& batch, bool replay = false);

  // The parts of check(), for cases that look at the results themselves.
  Backend& backend();                                            // Bound and loaded on first use.
  void load_with(const std::function<void(WeightSink&)>& load);  // In place of the given weights.
  void prepare(const Batch& batch);
  void submit(Batch batch, bool replay = false);
  StepOutput collect();
  Matrix read(BufferId id, int64_t rows);
  const Progress& progress() const { return *progress_; }

 private:
  struct alignas(4096) ProgressPage : Progress {};

  struct Entry {
    Role role = Role::kInput;
    int roundings = 0;
    int fp8_roundings = 0;
    int int8_roundings = 0;
    int64_t period = 0;
    Matrix given;
    std::vector<float> magnitudes;  // Of a plane's old tokens, by column.
  };

  BufferId add_buffer(Buffer buffer, Entry entry, float mean, float deviation);
  int64_t watched_rows(BufferId id, const Batch& batch) const;
  std::vector<int64_t> new_rows(BufferId plane, const Batch& batch) const;
  Matrix cached_tokens(BufferId plane, const Batch& batch) const;
  void write(BufferId id, Matrix values);
  void write_codes(BufferId id, Matrix codes);
  void apply_scales(BufferId id, const Matrix& scales, Matrix& values) const;
  void write_plane(BufferId id, Matrix values);
  void enqueue_ops();
  void settle(BufferId id, const std::vector<bool>& close_calls, size_t op, const Batch& batch);
  std::string compare(BufferId id, const Matrix& got, const std::vector<bool>& close_calls,
                      size_t op);
  void report(const Batch& batch, const std::string& what, const std::string& problem) const;

  Platform platform_;
  std::string label_;
  Limits limits_;
  int64_t pages_ = 0;
  std::vector<int64_t> window_pages_;  // Of each window group.
  bool skips_middles_;
  std::vector<Batch> batches_;
  Program program_;
  std::vector<Entry> entries_;  // One for each buffer.
  Reference reference_;
  bool captured_ = false;
  std::unique_ptr<ProgressPage> progress_ = std::make_unique<ProgressPage>();
  std::unique_ptr<Backend> backend_;
};

}  // namespace lockstep::test
