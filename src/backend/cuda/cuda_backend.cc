#include <algorithm>
#include <map>

#include "backend/backend.h"
#include "backend/cuda/device.h"
#include "backend/cuda/gemm/blackwell/check.h"
#include "backend/cuda/handles.h"
#include "backend/cuda/illegal_access.h"
#include "backend/cuda/launcher.h"
#include "backend/cuda/op_scratch.h"
#include "backend/cuda/step_queue.h"
#include "backend/cuda/utility.h"
#include "backend/cuda/weight_writer.h"
#include "backend/weight_arena.h"
#include "base/error.h"
#include "program/cache_size.h"
#include "program/cuda_checks.h"
#include "program/memory.h"
#include "program/micro_batches.h"
#include "program/native_fp4.h"

namespace lockstep {
namespace cuda {
namespace {

using Graph = Handle<cudaGraph_t, cudaGraphDestroy>;
using GraphInstance = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const BackendOptions& options)
      : gpu_(open_gpu(options)),
        stream_(make_stream()),
        weight_memory_(options.weight_memory),
        fp4_kernel_(options.fp4_kernel != nullptr ? *options.fp4_kernel : library_fp4_kernel()) {
    LOCKSTEP_CHECK(options.progress != nullptr);
    constexpr const char* kFailure = "cannot share the progress page with the GPU";
    check(cudaHostRegister(options.progress, sizeof(Progress), cudaHostRegisterMapped), kFailure);
    registered_progress_.reset(options.progress);
    void* mapped = nullptr;
    check(cudaHostGetDevicePointer(&mapped, options.progress, 0), kFailure);
    device_progress_ = static_cast<Progress*>(mapped);
  }

  // Kernels in flight still use what the members own.
  ~CudaBackend() override { cudaStreamSynchronize(stream_.get()); }

  DeviceInfo info() const override {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "cannot ask for the GPU's free memory");
    return {gpu_.name,
            static_cast<int64_t>(total),
            static_cast<int64_t>(free),
            gpu_.sharers,
            gpu_.uuid,
            gpu_.pci_address,
            gpu_.ordinal};
  }

  std::string check_native_fp4() override {
    return check_fp4_kernel(fp4_kernel_, gpu_, stream_.get());
  }
  void use_native_fp4() override { native_fp4_.kernel = &fp4_kernel_; }

  void bind(const Program& program, const Limits& limits) override {
    LOCKSTEP_CHECK(program_ == nullptr);
    check_ops(program, limits);
    // The account's bound is the larger, unless a kernel has outgrown it.
    const int64_t scratch_bytes =
        std::max(most_scratch_bytes(program, limits), cuda_scratch_bytes(program, limits));
    scratch_ = allocate_device(scratch_bytes, "the ops' scratch memory");
    if (const int64_t bytes = native_fp4_.kernel != nullptr ? native_fp4_bytes(program) : 0;
        bytes > 0) {
      fp4_scratch_ = allocate_device(bytes, "the operands of FP4 products");
      native_fp4_.scratch = std::span(fp4_scratch_.get(), bytes);
    }
    writer_.emplace(program, stream_.get(), std::span(scratch_.get(), scratch_bytes));
    program_ = &program;
    limits_ = limits;
    steps_.emplace(program, limits, stream_.get(), device_progress_, gpu_.sharers == 1);
    launcher_.emplace(program, steps_->reports().samples, steps_->reports().touched, stream_.get());
    buffers_.resize(program.buffers.size());
    addresses_.resize(program.buffers.size());
    if (weight_memory_) place_weights();
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const Buffer& buffer = program.buffers[i];
      if (buffer.storage == Storage::kPlane || buffer.bytes() == 0 || addresses_[i]) continue;
      allocate(i, buffer.bytes());
      clear(addresses_[i], buffer.bytes());
    }
    synchronise();
  }

  void write(const Block& block, const void* data) override {
    make_current();
    writer_->write(block, buffer_of(block), data);
  }

  void fill_random(const Block& block, const RandomValues& values) override {
    make_current();
    writer_->fill_random(block, buffer_of(block), values);
  }

  void finish_loading() override {
    writer_->finish(addresses_);
    synchronise();
  }

  void allocate_pages(PoolSizes sizes) override {
    LOCKSTEP_CHECK(graphs_.empty());
    pools_ = sizes;
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const Buffer& buffer = program_->buffers[i];
      if (buffer.storage != Storage::kPlane) continue;
      buffers_[i].reset();
      allocate(i, plane_rows(buffer, limits_, sizes) * buffer.row_bytes());
    }
  }

  void begin_step(Batch& batch) override {
    batch_ = &batch;
    profiled_step_ = profiling_;
    steps_->begin(batch, profiled_step_);
    if (batch.micro_batches.empty()) return;
    second_addresses_ = addresses_;
    for (size_t i = 0; i < addresses_.size(); ++i) {
      second_addresses_[i] =
          static_cast<std::byte*>(addresses_[i]) +
          second_offset(program_->buffers[i], batch.of(MicroBatch::kFirst).extents);
    }
  }

  void enqueue(int32_t op) override {
    last_op_ = op;
    launcher_->launch(context_of(op));
  }

  void end_step() override {
    launcher_->settle();
    if (profiled_step_) {
      // The last op ends where one more would begin. Progress must not show that one.
      Context past_end = context_of(static_cast<int32_t>(program_->ops.size()));
      past_end.stamp.target = nullptr;
      stamp_op(past_end);
    }
    std::vector<std::span<const int32_t>> readbacks;
    for (const Block& block : batch_->readbacks) {
      readbacks.emplace_back(reinterpret_cast<const int32_t*>(start_of(block)),
                             block.rows * block.cols);
    }
    steps_->end(readbacks);
    batch_ = nullptr;
  }

  std::optional<StepOutput> collect(Milliseconds wait) override { return steps_->collect(wait); }

  void capture(int32_t number, const std::function<void()>& enqueue_ops) override {
    constexpr const char* kFailure = "cannot capture a CUDA graph";
    launcher_->settle();
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), kFailure);
    cudaGraph_t captured = nullptr;
    try {
      enqueue_ops();
      launcher_->settle();
    } catch (...) {
      if (cudaStreamEndCapture(stream_.get(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
      throw;
    }
    check(cudaStreamEndCapture(stream_.get(), &captured), kFailure);
    const Graph graph(captured);
    cudaGraphExec_t instance = nullptr;
    check(cudaGraphInstantiate(&instance, graph.get()), kFailure);
    graphs_[number].reset(instance);
    check(cudaGraphUpload(instance, stream_.get()), kFailure);
  }

  void replay(int32_t number) override {
    const auto graph = graphs_.find(number);
    LOCKSTEP_CHECK(graph != graphs_.end());
    launcher_->settle();
    check(cudaGraphLaunch(graph->second.get(), stream_.get()), "cannot launch a CUDA graph");
  }

  void* address(BufferId buffer) override { return addresses_[buffer.value]; }
  void* stream() override { return stream_.get(); }

  void copy(void* to, const void* from, int64_t bytes, bool chained) override {
    launcher_->settle();
    if (chained) return copy_in_chain(context_of(last_op_), to, from, bytes);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_.get()),
          "cannot copy on the GPU");
  }

  void read(const Block& block, void* data) override {
    launcher_->settle();
    const Buffer& buffer = (*program_)[block.buffer];
    const int64_t width = buffer.bytes_of(block.cols);
    check(cudaMemcpy2DAsync(data, width, start_of(block), buffer.row_bytes(), width, block.rows,
                            cudaMemcpyDeviceToHost, stream_.get()),
          "cannot copy from the GPU");
    synchronise();
  }

  double measure_bandwidth() override { return measure_read_bandwidth(stream_.get()); }
  void set_profiling(bool on) override { profiling_ = on; }
  bool faulted() const override { return has_faulted(stream_.get()); }

  void enqueue_illegal_access(int64_t step) override {
    launcher_->settle();
    launch_illegal_access(stream_.get(), reinterpret_cast<int64_t*>(&device_progress_->step), step);
  }

 private:
  void make_current() const { check(cudaSetDevice(gpu_.ordinal), "cannot open the GPU"); }
  void synchronise() const { check(cudaStreamSynchronize(stream_.get()), "the GPU failed"); }

  void clear(void* data, int64_t bytes) const {
    check(cudaMemsetAsync(data, 0, bytes, stream_.get()), "cannot clear GPU memory");
  }

  void place_weights() {
    std::vector<std::pair<size_t, int64_t>> offsets;
    int64_t bytes = 0;
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const Buffer& buffer = program_->buffers[i];
      if (buffer.storage != Storage::kWeight || buffer.bytes() == 0) continue;
      offsets.emplace_back(i, bytes);
      bytes += round_up(buffer.bytes(), kArenaAlignment);
    }
    const WeightMemory memory = bytes > 0 ? weight_memory_(bytes) : WeightMemory{};
    if (memory.data == nullptr) return;
    for (const auto& [buffer, offset] : offsets) addresses_[buffer] = memory.data + offset;
    if (!memory.loaded) clear(memory.data, bytes);
  }

  // Any other buffer is an allocation of its own, so that compute-sanitizer knows its bounds.
  void allocate(size_t buffer, int64_t bytes) {
    buffers_[buffer] = allocate_device(bytes, program_->buffers[buffer].name);
    addresses_[buffer] = buffers_[buffer].get();
  }

  std::byte* buffer_of(const Block& block) const {
    const Buffer& buffer = (*program_)[block.buffer];
    const int64_t capacity =
        buffer.storage == Storage::kPlane ? plane_rows(buffer, limits_, pools_) : buffer.capacity;
    LOCKSTEP_CHECK(block.first_row + block.rows <= capacity && block.cols <= buffer.cols);
    return static_cast<std::byte*>(addresses_[block.buffer.value]);
  }

  std::byte* start_of(const Block& block) const {
    return buffer_of(block) + block.first_row * (*program_)[block.buffer].row_bytes();
  }

  Context context_of(int32_t op) const {
    LOCKSTEP_CHECK(batch_ != nullptr);
    const Op past_end;
    const Op& own = op < std::ssize(program_->ops) ? program_->ops[op] : past_end;
    const MicroBatch part = own.micro_batch;
    DeviceBatch arrays = steps_->device_batch();
    if (own.round > 0) {
      const BatchRows rows =
          steps_->chains().rounds.from((own.round - 1) * batch_->of(own).extents.tokens);
      arrays = {rows.tokens,  rows.positions, rows.cache_rows, rows.sequences,
                arrays.pages, rows.samples,   arrays.edits};
    }
    if (part == MicroBatch::kSecond) {
      // In a decode step, each token is a sequence.
      const int32_t first = batch_->of(MicroBatch::kFirst).extents.tokens;
      arrays.positions += first;
      arrays.cache_rows += first;
      arrays.sequences += first;
    }
    return {.program = *program_,
            .limits = limits_,
            .batch = batch_->of(own),
            .device_batch = arrays,
            .addresses = part == MicroBatch::kSecond ? second_addresses_ : addresses_,
            .pages = pools_.pages,
            .scratch = scratch_.get(),
            .stream = stream_.get(),
            .multiprocessors = gpu_.multiprocessors,
            .generation = gpu_.generation,
            .stamp = {.target = reinterpret_cast<int32_t*>(&device_progress_->op),
                      .op = op,
                      .began = steps_->reports().began + op},
            .chains = steps_->chains(),
            .native_fp4 = native_fp4_,
            .row_peaks = writer_->row_peaks()};
  }

  Gpu gpu_;
  Stream stream_;
  std::function<WeightMemory(int64_t)> weight_memory_;
  const Fp4Kernel& fp4_kernel_;
  Handle<Progress*, cudaHostUnregister> registered_progress_;
  Progress* device_progress_ = nullptr;

  const Program* program_ = nullptr;
  Limits limits_;
  std::vector<DeviceMemory> buffers_;
  std::vector<void*> addresses_;
  std::vector<void*> second_addresses_;  // As the second micro-batch of this step sees them.
  PoolSizes pools_;
  DeviceMemory scratch_;
  DeviceMemory fp4_scratch_;
  NativeFp4 native_fp4_;
  std::optional<WeightWriter> writer_;
  std::optional<StepQueue> steps_;
  std::optional<Launcher> launcher_;
  std::map<int32_t, GraphInstance> graphs_;

  const Batch* batch_ = nullptr;
  int32_t last_op_ = 0;
  bool profiling_ = false;
  bool profiled_step_ = false;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options) {
  return std::make_unique<cuda::CudaBackend>(options);
}

bool built_with_cuda() {
  return true;
}

}  // namespace lockstep
