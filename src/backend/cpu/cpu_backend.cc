#include <cstring>
#include <deque>
#include <map>

#include "backend/backend.h"
#include "backend/cpu/machine.h"
#include "backend/cpu/ops.h"
#include "backend/weight_arena.h"
#include "base/error.h"
#include "base/random.h"
#include "program/cache_size.h"

namespace lockstep::cpu {
namespace {

void run(Context& /*context*/, const op::Communication auto& /*op*/) {}

// Runs each op to its end inside enqueue(), so a step's output is ready at end_step().
class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options) : options_(options), pool_(options.threads) {}

  DeviceInfo info() const override {
    DeviceInfo info = describe_machine();
    info.name += fmt::format(" ({})", kernels_.name);
    info.sharers = options_.local_ranks;
    return info;
  }

  void bind(const Program& program, const Limits& limits) override {
    context_.emplace(Context{program, limits, kernels_, pool_, options_.bf16_products});
    context_->memory.resize(program.buffers.size());
    for (const Op& op : program.ops) prepare_op(op);
    for (size_t i = 0; i < program.buffers.size(); ++i) {
      Memory& memory = context_->memory[i];
      if (!memory.packed) memory.plain = Pages(program.buffers[i].bytes(), Pages::Use::kSparse);
    }
    if (options_.weight_memory) place_weights();
    for (size_t i = 0; i < program.buffers.size(); ++i) {
      const Buffer& buffer = program.buffers[i];
      std::optional<PackedMatrix>& packed = context_->memory[i].packed;
      if (!packed) continue;
      const WeightFormat& format = buffer.format;
      if (format.element == Element::kE4M3) {
        packed->scale_by({context_->row(buffer.scales), context_->cols(buffer.scales),
                          format.block_rows, format.block_cols});
      } else if (buffer.tensor_scales.valid()) {
        packed->scale_by({context_->row(buffer.tensor_scales), format.tensor_scale_cols(),
                          format.tensor_scale_rows});
      }
    }
    context_->op_scratch.allocate(1);
    context_->rounded_inputs.allocate(1);
    context_->thread_scratch.allocate(pool_.threads());
  }

  void write(const Block& block, const void* data) override {
    const int64_t row_bytes = buffer(block).bytes_of(block.cols);
    const auto* values = static_cast<const std::byte*>(data);
    if (std::optional<PackedMatrix>& packed = context_->memory[block.buffer.value].packed) {
      packed->set({block.first_row, block.first_row + block.rows}, block.cols, values, block.cols);
      return;
    }
    for (int64_t r = 0; r < block.rows; ++r) {
      std::memcpy(context_->row<std::byte>(block.buffer, block.first_row + r),
                  values + r * row_bytes, row_bytes);
    }
  }

  void fill_random(const Block& block, const RandomValues& random) override {
    if (buffer(block).format.is_four_bit()) return fill_random_codes(block, random);
    const DType dtype = buffer(block).dtype;
    std::vector<float> values(kWidestPanel * block.cols);
    std::vector<std::byte> stored(values.size() * size_of(dtype));
    for (int64_t i = 0; i * kWidestPanel < block.rows; ++i) {
      const Range rows = piece(block.rows, kWidestPanel, i);
      float* value = values.data();
      for (int64_t r = rows.begin; r < rows.end; ++r) {
        const int64_t first = random.first + r * random.stride;
        for (int64_t c = 0; c < block.cols; ++c) {
          *value++ = random.mean + random.deviation * random_weight(random.key, first + c);
        }
      }
      convert(values.data(), DType::kF32, stored.data(), dtype, rows.size() * block.cols);
      write({block.buffer, block.first_row + rows.begin, rows.size(), block.cols}, stored.data());
    }
  }

  void finish_loading() override {
    for (const Op& op : context_->program.ops) {
      if (const auto* mla = std::get_if<op::MlaAttention>(&op.body)) {
        cpu::finish_loading(*context_, *mla);
      }
    }
  }

  void allocate_pages(PoolSizes sizes) override {
    pools_ = sizes;
    for (size_t i = 0; i < context_->memory.size(); ++i) {
      const Buffer& plane = context_->program.buffers[i];
      if (plane.storage != Storage::kPlane) continue;
      context_->memory[i].plain = Pages(rows_of(plane) * plane.row_bytes(), Pages::Use::kSparse);
    }
  }

  void begin_step(Batch& batch) override {
    context_->batch = &batch;
    context_->output = {};
    if (profiling_) context_->output.op_microseconds.resize(context_->program.ops.size());
    timed_op_ = kNoOp;
    options_.progress->op = kNoOp;
    options_.progress->step = batch.step;
  }

  void enqueue(int32_t index) override {
    const op::Any& body = context_->program.ops[index].body;
    if (recording_ != nullptr) {
      // A replay cannot call the transport.
      LOCKSTEP_CHECK(!group_of(body).valid());
      recording_->push_back(index);
      return;
    }
    options_.progress->op = index;
    time_op(index);
    Batch* whole = context_->batch;
    const MicroBatch part = context_->program.ops[index].micro_batch;
    context_->batch = &whole->of(context_->program.ops[index]);
    context_->drafting = context_->program.ops[index].round > 0;
    if (part == MicroBatch::kSecond) context_->first_half = &whole->of(MicroBatch::kFirst).extents;
    std::visit([&](const auto& op) { run(*context_, op); }, body);
    context_->batch = whole;
    context_->first_half = nullptr;
  }

  void end_step() override {
    time_op(kNoOp);
    std::vector<int32_t>& values = context_->output.read_back;
    for (const Block& block : context_->batch->readbacks) {
      values.resize(values.size() + block.rows * block.cols);
      read(block, values.data() + values.size() - block.rows * block.cols);
    }
    finished_.push_back(std::move(context_->output));
    context_->batch = nullptr;
  }

  std::optional<StepOutput> collect(Milliseconds /*wait*/) override {
    if (finished_.empty()) return std::nullopt;
    StepOutput output = std::move(finished_.front());
    finished_.pop_front();
    return output;
  }

  // There is no launch cost to save, so a graph is just the list of its ops.
  void capture(int32_t graph, const std::function<void()>& enqueue_ops) override {
    recording_ = &(graphs_[graph] = {});
    enqueue_ops();
    recording_ = nullptr;
  }

  void replay(int32_t graph) override {
    for (const int32_t op : graphs_.at(graph)) enqueue(op);
  }

  void* address(BufferId buffer) override { return context_->row(buffer); }
  void* stream() override { return nullptr; }
  void copy(void* to, const void* from, int64_t bytes, bool /*chained*/) override {
    std::memcpy(to, from, bytes);
  }

  void read(const Block& block, void* data) override {
    const int64_t row_bytes = buffer(block).bytes_of(block.cols);
    for (int64_t r = 0; r < block.rows; ++r) {
      std::memcpy(static_cast<std::byte*>(data) + r * row_bytes,
                  context_->row<std::byte>(block.buffer, block.first_row + r), row_bytes);
    }
  }

  double measure_bandwidth() override {
    // Together the node's ranks read far more than any cache holds.
    constexpr int64_t kNodeBytes = int64_t{1} << 30;
    constexpr int64_t kLeastBytes = int64_t{32} << 20;
    const int64_t node_bytes = std::min(kNodeBytes, info().free_bytes / 2);
    return measure_read_bandwidth(pool_, kernels_,
                                  std::max(kLeastBytes, node_bytes / options_.local_ranks));
  }

  void set_profiling(bool on) override { profiling_ = on; }

 private:
  void fill_random_codes(const Block& block, const RandomValues& random) {
    std::vector<uint32_t> words;
    for (int64_t r = 0; r < block.rows; ++r) {
      for (int64_t c = 0; c < block.cols; c += kCodesPerWord) {
        const int64_t element = random.first + r * random.stride + c;
        words.push_back(random_codes(random.key, element / kCodesPerWord));
      }
    }
    write(block, words.data());
  }

  void prepare_op(const Op& op) {
    try {
      std::visit(
          [&](const auto& body) {
            if constexpr (requires { prepare(*context_, body); }) prepare(*context_, body);
          },
          op.body);
    } catch (const Error& error) {
      fail(error.kind(), "the CPU cannot run {}: {}", op.name, error.what());
    }
  }

  // Nothing has touched the pages that the weights were first given.
  void place_weights() {
    std::vector<std::pair<Pages*, int64_t>> offsets;
    int64_t bytes = 0;
    for (size_t i = 0; i < context_->memory.size(); ++i) {
      if (context_->program.buffers[i].storage != Storage::kWeight) continue;
      for (Pages* pages : context_->memory[i].loaded_pages()) {
        offsets.emplace_back(pages, bytes);
        bytes += round_up(pages->bytes(), kArenaAlignment);
      }
    }
    const WeightMemory arena = bytes > 0 ? options_.weight_memory(bytes) : WeightMemory{};
    if (arena.data == nullptr) return;
    for (const auto& [pages, offset] : offsets) pages->move_to(arena.data + offset);
    for (Memory& memory : context_->memory) {
      if (arena.loaded && memory.absorbed_keys) memory.plain = {};
    }
    constexpr int64_t kTaskBytes = 64 * kHugePageBytes;
    const int64_t huge_bytes = bytes - bytes % kHugePageBytes;
    pool_.run(ceil_div(huge_bytes, kTaskBytes), [&](int64_t task, int /*thread*/) {
      const Range part = piece(huge_bytes, kTaskBytes, task);
      collapse_to_huge_pages(arena.data + part.begin, part.size());
    });
  }

  int64_t rows_of(const Buffer& buffer) const {
    return buffer.storage == Storage::kPlane ? plane_rows(buffer, context_->limits, pools_)
                                             : buffer.capacity;
  }

  // The buffer of a block, which must lie within it.
  const Buffer& buffer(const Block& block) const {
    const Buffer& buffer = context_->program[block.buffer];
    LOCKSTEP_CHECK(block.first_row >= 0 && block.first_row + block.rows <= rows_of(buffer) &&
                   block.cols <= buffer.cols);
    return buffer;
  }

  // Ends the time of the op before, and begins that of `next`.
  void time_op(int32_t next) {
    std::vector<float>& microseconds = context_->output.op_microseconds;
    if (microseconds.empty()) return;
    if (timed_op_ != kNoOp)
      microseconds[timed_op_] = static_cast<float>(1e6 * seconds_since(op_began_));
    timed_op_ = next;
    op_began_ = Clock::now();
  }

  BackendOptions options_;
  const Kernels& kernels_ = best_kernels();
  ThreadPool pool_;
  std::optional<Context> context_;  // From bind() on.
  PoolSizes pools_;
  std::deque<StepOutput> finished_;

  std::map<int32_t, std::vector<int32_t>> graphs_;
  std::vector<int32_t>* recording_ = nullptr;

  bool profiling_ = false;
  int32_t timed_op_ = kNoOp;
  Clock::time_point op_began_;
};

}  // namespace
}  // namespace lockstep::cpu

namespace lockstep {

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options) {
  return std::make_unique<cpu::CpuBackend>(options);
}

}  // namespace lockstep
