#include "backend/bench.h"

#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "backend/compare.h"
#include "base/error.h"
#include "base/random.h"

namespace lockstep::test {
namespace {

constexpr int64_t kGuardRows = 40;  // Watched past a step's rows.
constexpr float kPoisonId = 1 << 23;

std::vector<std::byte> encode(const std::vector<float>& values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  if (dtype == DType::kI32) {
    std::ranges::copy(values, reinterpret_cast<int32_t*>(bytes.data()));
  } else {
    convert(values.data(), DType::kF32, bytes.data(), dtype, std::ssize(values));
  }
  return bytes;
}

void decode(const std::vector<std::byte>& bytes, DType dtype, std::vector<float>& values) {
  if (dtype == DType::kI32) {
    std::copy_n(reinterpret_cast<const int32_t*>(bytes.data()), values.size(), values.begin());
  } else {
    convert(bytes.data(), dtype, values.data(), DType::kF32, std::ssize(values));
  }
}

// Whether an op after the one at `index` adds to the same residual.
bool written_later(const Program& program, size_t index, BufferId id) {
  return std::any_of(program.ops.begin() + index + 1, program.ops.end(), [&](const Op& later) {
    const auto* add = std::get_if<op::AddNorm>(&later.body);
    return add != nullptr && add->residual == id;
  });
}

// Gives the group's runs room for any span, and returns the pages that any step can do with.
int64_t fit_window(const std::vector<Work>& steps, WindowGroup& group) {
  int64_t most = 0;
  for (const Work& work : steps) {
    int64_t pages = 0;
    for (const Span& span : work) {
      const int32_t run = ceil_div(group.window + span.length, group.page_size) + 1;
      group.run_pages = std::max(group.run_pages, run);
      pages += run;
    }
    most = std::max(most, pages);
  }
  return most;
}

std::string describe(const Batch& batch) {
  std::string text = fmt::format("step {}, {} rows, cached+new:", batch.step, batch.extents.tokens);
  for (size_t i = 0; i < std::min<size_t>(batch.sequences.size(), 10); ++i) {
    const Sequence& sequence = batch.sequences[i];
    text += fmt::format(" {}+{}", sequence.context - sequence.length, sequence.length);
  }
  return batch.sequences.size() > 10 ? text + " ..." : text;
}

}  // namespace

Bench::Bench(const Platform& platform, std::string label, const std::vector<Work>& steps,
             const Windows& windows)
    : platform_(platform),
      label_(std::move(label)),
      limits_{.page_size = platform.page_size,
              .context_length = 1,
              .max_running = 1,
              .windows = windows.groups},
      skips_middles_(windows.skips_middles),
      program_{.rank = {0}, .deterministic = platform.deterministic},
      reference_{.program = program_, .limits = limits_} {
  for (const Work& work : steps) pages_ = std::max(pages_, pages_of(work, limits_.page_size) + 2);
  for (const Work& work : steps) {
    batches_.push_back(make_batch(work, std::ssize(batches_) + 1, limits_.page_size, pages_));
    const Extents& extents = batches_.back().extents;
    limits_.max_running = std::max(limits_.max_running, extents.samples);
    limits_.max_step_tokens = std::max(limits_.max_step_tokens, extents.tokens);
    for (const Span& span : work) {
      limits_.context_length = std::max(limits_.context_length, span.context());
    }
  }
  limits_.max_samples = limits_.max_running;
  for (WindowGroup& group : limits_.windows) window_pages_.push_back(fit_window(steps, group));
  for (Batch& batch : batches_) batch = with_windows(std::move(batch));
}

Batch Bench::with_windows(Batch batch) const {
  if (window_pages_.empty()) return batch;
  return with_window_tables(std::move(batch), limits_, window_pages_, skips_middles_);
}

BufferId Bench::add_buffer(Buffer buffer, Entry entry, float mean, float deviation) {
  entry.given = {buffer.cols, std::vector<float>(buffer.capacity * buffer.cols, mean)};
  const uint64_t key = mix_bits(entries_.size() + 1);
  for (size_t i = 0; deviation != 0 && i < entry.given.values.size(); ++i) {
    entry.given.values[i] += deviation * random_weight(key, i);
  }
  entries_.push_back(std::move(entry));
  reference_.buffers.emplace_back();
  return program_.add(std::move(buffer));
}

BufferId Bench::matrix(int64_t rows, int64_t cols, Quantization quantization) {
  Buffer buffer{"matrix", Storage::kWeight, platform_.weights, Rows::kFixed, rows, cols};
  buffer.format = rounded_format(quantization);
  return add_buffer(std::move(buffer), {}, 0, 1 / std::sqrt(static_cast<float>(cols)));
}

BufferId Bench::fp8_matrix(int64_t rows, int64_t cols, const Blocks& blocks) {
  const float deviation = blocks.largest / std::numbers::sqrt3_v<float>;
  const BufferId scales = add_buffer({"scales", Storage::kWeight, DType::kF32, Rows::kFixed,
                                      ceil_div(rows, blocks.rows), ceil_div(cols, blocks.cols)},
                                     {}, 0, 1 / std::numbers::sqrt3_v<float>);
  for (float& scale : (*this)[scales].values) {
    scale = std::exp2(scale) / (deviation * std::sqrt(static_cast<float>(cols)));
  }
  WeightFormat format{Element::kE4M3, blocks.rows, blocks.cols};
  format.input_scale_format = blocks.input_scale_format;
  return add_buffer(
      {"matrix", Storage::kWeight, DType::kF8E4M3, Rows::kFixed, rows, cols, scales, format}, {}, 0,
      deviation);
}

BufferId Bench::four_bit_matrix(int64_t rows, int64_t cols, const WeightFormat& format) {
  // Its values are 2^x, for x uniform from -1 to 1, times `size`.
  const auto add_scales = [&](DType dtype, int64_t height, int64_t width, float size) {
    const BufferId id = add_buffer({"scales", Storage::kWeight, dtype, Rows::kFixed, height, width},
                                   {}, 0, 1 / std::numbers::sqrt3_v<float>);
    for (float& scale : (*this)[id].values) scale = size * std::exp2(scale);
    return id;
  };
  const auto add_codes = [&](Buffer buffer) {
    const BufferId id = add_buffer(std::move(buffer), {}, 0, 0);
    for (uint64_t i = 0; float& code : (*this)[id].values) {
      code = static_cast<float>(random_bits(id.value, i++) % 16);
    }
    return id;
  };
  const int64_t groups = cols / format.block_cols;
  float size = 0.25F / std::sqrt(static_cast<float>(cols));
  Buffer matrix{"matrix", Storage::kWeight, DType::kI32, Rows::kFixed, rows, cols, {}, format};
  if (format.tensor_scale_rows > 0) {
    matrix.tensor_scales = add_scales(DType::kF32, ceil_div(rows, format.tensor_scale_rows),
                                      format.tensor_scale_cols(), size / 224);
    size = 224;  // Up to the largest E4M3.
  }
  matrix.scales = add_scales(dtype_of(format.scale_type), rows, groups, size);
  if (format.scale_type == ScaleType::kE8M0) {
    for (float& scale : (*this)[matrix.scales].values) scale = 127 + std::round(std::log2(scale));
  }
  if (format.has_zero_points) {
    matrix.zero_points =
        add_codes({"zero points", Storage::kWeight, DType::kU8, Rows::kFixed, rows, groups});
  }
  return add_codes(std::move(matrix));
}

BufferId Bench::vector(int64_t cols, float mean, float deviation) {
  return add_buffer({"vector", Storage::kWeight, DType::kF32, Rows::kFixed, 1, cols}, {}, mean,
                    deviation);
}

BufferId Bench::table(int64_t rows, int64_t cols, float deviation, DType dtype) {
  return add_buffer({"table", Storage::kWeight, dtype, Rows::kFixed, rows, cols}, {}, 0, deviation);
}

op::MlpWeights Bench::mlp(int64_t hidden, int64_t width, int64_t experts) {
  return {matrix(experts * 2 * width, hidden), matrix(experts * hidden, width)};
}

op::Rope Bench::rope(int64_t dimensions, float scale, bool adjacent_pairs) {
  const BufferId frequencies = vector(dimensions / 2);
  for (int64_t i = 0; i < dimensions / 2; ++i) {
    (*this)[frequencies][0][i] = static_cast<float>(std::pow(1e4, -2.0 * i / dimensions));
  }
  return {frequencies, scale, adjacent_pairs};
}

BufferId Bench::activation(Role role, std::string name, int64_t cols, const Spec& spec) {
  const int64_t capacity = spec.capacity > 0                 ? spec.capacity
                           : spec.rows == Rows::kSamples     ? limits_.max_samples
                           : spec.rows == Rows::kStageTokens ? 3 * limits_.max_step_tokens
                                                             : limits_.max_step_tokens;
  const bool given = role == Role::kInput || role == Role::kUpdated;
  return add_buffer(
      {std::move(name), Storage::kActivation, spec.dtype.value_or(platform_.activations), spec.rows,
       capacity, cols},
      {role, spec.roundings, platform_.device == Device::kCuda ? spec.fp8_roundings : 0,
       spec.int8_roundings},
      0, given ? 1 : 0);
}

BufferId Bench::input(int64_t cols, Rows rows) {
  return activation(Role::kInput, "in", cols, {.rows = rows});
}

BufferId Bench::output(int64_t cols, int roundings, Rows rows) {
  return activation(Role::kOutput, "out", cols, {.rows = rows, .roundings = roundings});
}

BufferId Bench::plane(int64_t cols, int roundings, int32_t block_cols, std::optional<DType> dtype) {
  Buffer buffer{"cache", Storage::kPlane, dtype.value_or(platform_.cache), Rows::kFixed, 0, cols};
  if (buffer.dtype == DType::kF8E4M3) {
    buffer.scales = plane(ceil_div(cols, block_cols), 0, 0, DType::kF32);
    entries_[buffer.scales.value].role = Role::kScratch;  // It is written with its values.
    buffer.format = {Element::kE4M3, 1, block_cols};
  }
  return add_buffer(
      std::move(buffer),
      {.role = Role::kUpdated, .roundings = roundings, .magnitudes = std::vector<float>(cols, 1)},
      0, 0);
}

BufferId Bench::placed(BufferId plane, int32_t cache_group, int32_t tokens_per_row) {
  Buffer& buffer = program_.buffers[plane.value];
  buffer.cache_group = cache_group;
  buffer.tokens_per_row = tokens_per_row;
  if (buffer.scales.valid()) placed(buffer.scales, cache_group, tokens_per_row);
  return plane;
}

void Bench::magnify_cached(BufferId plane, Range columns, float factor) {
  for (int64_t c = columns.begin; c < columns.end; ++c) {
    entries_[plane.value].magnitudes[c] *= factor;
  }
}

BufferId Bench::state(std::string name, int64_t rows, int64_t cols) {
  return add_buffer({std::move(name), Storage::kState, DType::kI32, Rows::kFixed, rows, cols},
                    {Role::kUpdated}, 0, 0);
}

void Bench::load_with(const std::function<void(WeightSink&)>& load) {
  hwy::DisableTargets(platform_.disabled_targets);
  const BackendOptions options{.threads = platform_.threads,
                               .progress = progress_.get(),
                               .bf16_products = platform_.bf16_products,
                               .multiprocessors = platform_.multiprocessors,
                               .fp4_kernel = platform_.fp4_kernel};
  backend_ =
      platform_.device == Device::kCpu ? make_cpu_backend(options) : make_cuda_backend(options);
  if (platform_.native_fp4) backend_->use_native_fp4();
  backend_->bind(program_, limits_);
  load(*backend_);
  backend_->finish_loading();
  int64_t windows = 0;
  for (size_t i = 0; i < window_pages_.size(); ++i) {
    windows = std::max(windows, ceil_div(window_pages_[i], limits_.windows[i].run_pages));
  }
  backend_->allocate_pages({pages_, windows});
}

Backend& Bench::backend() {
  if (backend_) return *backend_;
  load_with([&](WeightSink& /*sink*/) {
    for (BufferId id{0}; id.value < std::ssize(entries_); ++id.value) {
      const Storage storage = program_[id].storage;
      if (storage != Storage::kWeight && storage != Storage::kState) continue;
      if (program_[id].format.is_four_bit()) {
        write_codes(id, std::move((*this)[id]));
        continue;
      }
      write(id, std::move((*this)[id]));
      const BufferId scales = program_[id].scales;
      if (scales.valid()) apply_scales(id, reference_[scales], reference_[id]);
    }
  });
  return *backend_;
}

void Bench::apply_scales(BufferId id, const Matrix& scales, Matrix& values) const {
  const Buffer& buffer = program_[id];
  for (int64_t r = 0; r < values.rows(); ++r) {
    const float* of_row = scales[r / buffer.format.block_rows];
    float* row = values[r];
    for (int32_t c = 0; c < buffer.cols; ++c) row[c] *= of_row[c / buffer.format.block_cols];
  }
}

// Gives the device the codes, and the reference the weights. Their companions have been written.
void Bench::write_codes(BufferId id, Matrix codes) {
  const Buffer& buffer = program_[id];
  const WeightFormat& format = buffer.format;
  std::vector<uint8_t> bytes(buffer.bytes());
  for (int64_t i = 0; float& value : codes.values) {
    const auto code = static_cast<int>(value);
    const int64_t group = i / format.block_cols;
    bytes[i / 2] |= code << (i % 2 * 4);
    if (format.element == Element::kE2M1) {
      const int exponent = code / 2 % 4;
      value = exponent == 0 ? 0.5F * (code % 2) : std::ldexp(2.0F + code % 2, exponent - 2);
      if (code >= 8) value = -value;
    } else {
      value -= format.has_zero_points ? reference_[buffer.zero_points].values[group] : 8;
    }
    const float scale = reference_[buffer.scales].values[group];
    value *= format.scale_type == ScaleType::kE8M0 ? std::exp2(scale - 127) : scale;
    if (buffer.tensor_scales.valid()) {
      value *= *reference_[buffer.tensor_scales][i / buffer.cols / format.tensor_scale_rows];
    }
    ++i;
  }
  backend_->write({id, 0, codes.rows(), codes.cols}, bytes.data());
  if (format.element == Element::kInt4) {  // They are multiplied out in the activations' type.
    decode(encode(codes.values, platform_.activations), platform_.activations, codes.values);
  }
  reference_[id] = std::move(codes);
}

// In FP8, a block's scale is 1 to 8 times what it needs, so that a neighbour's would not do.
void Bench::write_plane(BufferId id, Matrix values) {
  const Buffer& buffer = program_[id];
  if (!buffer.scales.valid()) return write(id, std::move(values));
  Matrix scales{program_[buffer.scales].cols, {}};
  for (int64_t r = 0; r < values.rows(); ++r) {
    for (int64_t first = 0; first < buffer.cols; first += buffer.format.block_cols) {
      const std::span block(values[r] + first,
                            std::min<int64_t>(buffer.format.block_cols, buffer.cols - first));
      const auto spare = static_cast<int>(mix_bits(std::bit_cast<uint32_t>(block[0])) % 4);
      const float scale = std::isnan(block[0]) ? NAN : std::ldexp(cache_scale(block), spare);
      for (float& value : block) value /= scale;
      scales.values.push_back(scale);
    }
  }
  write(id, std::move(values));
  apply_scales(id, scales, reference_[id]);
  write(buffer.scales, std::move(scales));
}

// Gives the device and the reference the same rounded values.
void Bench::write(BufferId id, Matrix values) {
  const std::vector<std::byte> bytes = encode(values.values, program_[id].dtype);
  decode(bytes, program_[id].dtype, values.values);
  backend_->write({id, 0, values.rows(), values.cols}, bytes.data());
  reference_[id] = std::move(values);
}

Matrix Bench::read(BufferId id, int64_t rows) {
  const Buffer& buffer = program_[id];
  std::vector<std::byte> bytes(rows * buffer.row_bytes());
  backend().read({id, 0, rows, buffer.cols}, bytes.data());
  Matrix matrix{buffer.cols, std::vector<float>(rows * buffer.cols)};
  decode(bytes, buffer.dtype, matrix.values);
  return matrix;
}

int64_t Bench::watched_rows(BufferId id, const Batch& batch) const {
  const Buffer& buffer = program_[id];
  if (const int32_t window = buffer.cache_group - 1; window >= 0) {
    return window_pages_[window] * limits_.windows[window].page_size;
  }
  if (buffer.storage == Storage::kPlane) return pages_ * limits_.page_size / buffer.tokens_per_row;
  if (buffer.rows == Rows::kSent) return buffer.capacity;  // Pack runs before they are counted.
  return std::min(buffer.capacity, batch.extents.rows_of(buffer) + kGuardRows);
}

std::vector<int64_t> Bench::new_rows(BufferId plane, const Batch& batch) const {
  std::vector<int64_t> rows;
  for (const Sequence& sequence : batch.sequences) {
    for (int32_t i = sequence.context - sequence.length; i < sequence.context; ++i) {
      rows.push_back(row_in(program_[plane], limits_, batch, sequence, i));
    }
  }
  return rows;
}

// A window's values follow from their positions, so they are the same however it is paged.
Matrix Bench::cached_tokens(BufferId plane, const Batch& batch) const {
  const Buffer& buffer = program_[plane];
  const int64_t cols = buffer.cols;
  Matrix cache{cols, std::vector<float>(watched_rows(plane, batch) * cols, NAN)};
  const uint64_t key = random_bits(plane.value, batch.step);
  const int64_t period = entries_[plane.value].period;
  const std::vector<float>& magnitudes = entries_[plane.value].magnitudes;
  const bool in_window = buffer.cache_group > 0;
  for (const Sequence& sequence : batch.sequences) {
    const int32_t old = sequence.context - sequence.length;
    const int32_t reach = in_window ? limits_.windows[buffer.cache_group - 1].window - 1 : old;
    for (int32_t i = std::max(old - reach, 0); i < old; ++i) {
      const int64_t row = row_in(buffer, limits_, batch, sequence, i);
      if (row < 0) continue;
      const int64_t number =
          in_window ? int64_t{sequence.first_row} * limits_.context_length + i : row;
      const int64_t first = (period > 0 ? i / buffer.tokens_per_row % period : number) * cols;
      for (int64_t c = 0; c < cols; ++c)
        cache[row][c] = magnitudes[c] * random_weight(key, first + c);
    }
  }
  return cache;
}

void Bench::prepare(const Batch& batch) {
  backend();
  for (BufferId id{0}; id.value < std::ssize(entries_); ++id.value) {
    const Buffer& buffer = program_[id];
    const Entry& entry = entries_[id.value];
    if (buffer.storage == Storage::kPlane && entry.role != Role::kScratch) {
      write_plane(id, cached_tokens(id, batch));
    }
    if (buffer.storage != Storage::kActivation) continue;
    const float poison = buffer.dtype == DType::kI32 ? kPoisonId : NAN;
    Matrix values{buffer.cols, std::vector<float>(watched_rows(id, batch) * buffer.cols, poison)};
    if (entry.role == Role::kInput || entry.role == Role::kUpdated) {
      std::copy_n(entry.given[0], batch.extents.rows_of(buffer) * buffer.cols, values[0]);
    }
    write(id, std::move(values));
  }
}

void Bench::enqueue_ops() {
  for (int32_t i = 0; i < std::ssize(program_.ops); ++i) backend_->enqueue(i);
}

void Bench::submit(Batch batch, bool replay) {
  backend().begin_step(batch);
  if (replay) {
    const int32_t bucket = batch.extents.tokens;
    if (!std::exchange(captured_, true)) backend_->capture(bucket, [&] { enqueue_ops(); });
    backend_->replay(bucket);
  } else {
    enqueue_ops();
  }
  backend_->end_step();
}

StepOutput Bench::collect() {
  // Under compute-sanitizer a step can take minutes.
  std::optional<StepOutput> output = backend_->collect(Milliseconds(500'000));
  if (!output) fail(ErrorKind::kSystem, "{}: the step did not end", label_);
  return std::move(*output);
}

void Bench::report(const Batch& batch, const std::string& what, const std::string& problem) const {
  if (problem.empty()) return;
  ADD_FAILURE() << label_ << " (" << describe(batch) << ") " << what << ": " << problem;
}

std::string Bench::compare(BufferId id, const Matrix& got, const std::vector<bool>& close_calls,
                           size_t op) {
  const Entry& entry = entries_[id.value];
  const Tolerance tolerance{program_[id].dtype, platform_.activations, entry.roundings,
                            entry.fp8_roundings, entry.int8_roundings};
  Matrix& want = reference_[id];
  if (tolerance.stored != DType::kI32) return compare_values(got, want, got.rows(), tolerance);
  const op::Any& body = program_.ops[op].body;
  if (std::holds_alternative<op::Indexer>(body) ||
      std::holds_alternative<op::CompressedIndexer>(body)) {
    std::string problem = compare_selection(got, reference_.index_scores, tolerance);
    if (!problem.empty()) return problem;
    // What remains to compare is the poison past the tokens.
    std::copy(got[0], got[std::ssize(reference_.index_scores)], want[0]);
  }
  return compare_ids(got, want, got.rows(), close_calls);
}

void Bench::settle(BufferId id, const std::vector<bool>& close_calls, size_t op,
                   const Batch& batch) {
  const Buffer& buffer = program_[id];
  const Entry& entry = entries_[id.value];
  Matrix& want = reference_[id];
  if (entry.role == Role::kScratch || written_later(program_, op, id)) {
    decode(encode(want.values, buffer.dtype), buffer.dtype, want.values);
    return;
  }
  Matrix got = read(id, watched_rows(id, batch));
  if (buffer.scales.valid()) {
    const Matrix scales = read(buffer.scales, got.rows());
    report(batch, program_.ops[op].name + " -> scales of " + buffer.name,
           compare_scales(scales, want, buffer.format.block_cols, new_rows(id, batch)));
    apply_scales(id, scales, got);
  }
  const std::string problem = compare(id, got, close_calls, op);
  report(batch, program_.ops[op].name + " -> " + buffer.name, problem);
  // Wrong ids could send the reference out of bounds.
  if (problem.empty() || buffer.dtype != DType::kI32) want = std::move(got);
}

StepOutput Bench::check(const Batch& batch, bool replay) {
  prepare(batch);
  submit(batch, replay);
  StepOutput output = collect();

  reference_.samples.clear();
  reference_.experts_touched.clear();
  for (size_t op = 0; op < program_.ops.size(); ++op) {
    reference_.on_written = [&](BufferId id, const std::vector<bool>& close_calls) {
      settle(id, close_calls, op, batch);
    };
    reference_.run(program_.ops[op].body, batch);
  }
  EXPECT_EQ(output.experts_touched, reference_.experts_touched)
      << label_ << ", " << describe(batch);
  EXPECT_EQ(output.samples.size(), reference_.samples.size()) << label_ << ", " << describe(batch);
  int reports = 0;
  for (size_t s = 0; s < std::min(output.samples.size(), reference_.samples.size()); ++s) {
    const SampleRow& row = batch.samples[s];
    const std::string problem = compare_sample(output.samples[s], reference_.samples[s], row);
    if (problem.empty() || ++reports > 6) continue;
    report(batch,
           fmt::format("sample {} (temperature {}, top_k {}, top_p {}, min_p {}, {} edits)", s,
                       row.temperature, row.top_k, row.top_p, row.min_p, row.edit_count),
           problem);
  }
  return output;
}

void Bench::check_all(bool replay) {
  for (const Batch& batch : batches_) check(batch, replay);
}

}  // namespace lockstep::test
