#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "backend/batch.h"
#include "base/units.h"
#include "plan/layout.h"
#include "plan/progress.h"
#include "program/program.h"
#include "program/weight_sink.h"

namespace lockstep {

namespace cuda {
struct Fp4Kernel;
}

struct DeviceInfo {
  std::string name;
  int64_t total_bytes = 0;  // On the CPU: the machine's memory, or its container's limit.
  int64_t free_bytes = 0;
  int32_t sharers = 1;      // This node's ranks that use the same memory, this one included.
  std::string uuid;         // Of a GPU; empty on the CPU.
  std::string pci_address;  // Of a GPU, as in "0000:1b:00.0".
  int32_t ordinal = 0;      // Of a GPU, among those visible.
};

// Runs one rank's Program on one device. Apart from WeightSink, one thread calls it.
//
// Start-up: bind, the weights, finish_loading, allocate_pages, and a capture for each bucket.
// A step: begin_step, then either replay or enqueue for each op, then end_step. Up to
// Limits::steps_in_flight steps may be ended and not yet collected.
class Backend : public WeightSink {
 public:
  virtual DeviceInfo info() const = 0;

  // Both come before bind(). The first tries the FP4 tensor cores against the portable kernel, and
  // says what keeps the device from using them, if anything does. Only if nothing does may the
  // second follow.
  virtual std::string check_native_fp4() { return "it is not a GPU"; }
  virtual void use_native_fp4() {}

  // Allocates every buffer but the planes, and all scratch memory. Throws an input error that
  // names the op and the value if the device cannot run the Program. `program` outlives the
  // backend.
  virtual void bind(const Program& program, const Limits& limits) = 0;
  // From here on the backend may keep weights in any form.
  virtual void finish_loading() = 0;
  // The planes' contents are unspecified, and may be NaN, until an op stores to them.
  virtual void allocate_pages(PoolSizes sizes) = 0;

  // The caller leaves `batch` unchanged until end_step, but for Extents::sent and
  // Extents::received. PlaceChains and Accept may write to it.
  virtual void begin_step(Batch& batch) = 0;
  // Stamps Progress and runs the op, in order. For communication it only stamps; the caller then
  // carries that out. The caller skips the compute ops that have no rows.
  virtual void enqueue(int32_t op) = 0;
  virtual void end_step() = 0;
  // The output of the oldest step not yet collected, or nothing if that takes longer than `wait`.
  virtual std::optional<StepOutput> collect(Milliseconds wait) = 0;

  // Records, without running it, what `enqueue_ops` enqueues for the current batch, a decode batch.
  // The graph of that number then serves every batch with its extents, whatever the contexts.
  virtual void capture(int32_t graph, const std::function<void()>& enqueue_ops) = 0;
  virtual void replay(int32_t graph) = 0;

  // For transports: where a buffer other than a weight lies, and the stream that ops run on (a
  // cudaStream_t, or null on the CPU).
  virtual void* address(BufferId buffer) = 0;
  virtual void* stream() = 0;
  // Enqueues a copy between two such addresses. It may be captured. If `chained`, a kernel does it,
  // whose neighbours may start early, as they do around the kernels over peer memory.
  virtual void copy(void* to, const void* from, int64_t bytes, bool chained) = 0;
  // Waits for all that is enqueued, then copies out a block of a buffer other than a weight.
  virtual void read(const Block& block, void* data) = 0;

  // Bytes a second that the device reads from its memory, measured now.
  virtual double measure_bandwidth() = 0;
  // Whether the steps begun from now on report StepOutput::op_microseconds, if the backend can.
  virtual void set_profiling(bool /*on*/) {}
  // Whether a kernel has faulted, after which the device is of no use to this process.
  virtual bool faulted() const { return false; }
  // For --inject-fault, on a GPU: enqueues a kernel that makes an illegal access if it runs in
  // `step`, and otherwise does nothing. It may be captured.
  virtual void enqueue_illegal_access(int64_t /*step*/) {}
};

// Memory for all of a Program's weights, which outlives the backend.
struct WeightMemory {
  std::byte* data = nullptr;  // Null if there is none, and the backend must allocate its own.
  // Whether an earlier backend with the same options and Program has finished loading into it. Only
  // routed experts may then be written again.
  bool loaded = false;
};

struct BackendOptions {
  int32_t first_gpu = 0;   // That of this node's first rank.
  int32_t local_rank = 0;  // Among this node's ranks.
  int32_t local_ranks = 1;
  bool share_gpus = false;       // Whether there may be more ranks than GPUs.
  int32_t threads = 1;           // Of the CPU backend.
  Progress* progress = nullptr;  // Required; page-aligned, and outlives the backend.
  // Whether a CPU that can multiply pairs of bfloat16 may round activations in order to.
  bool bf16_products = false;
  // Unless 0, CUDA divides work as if the GPU had so many, and small tests reach what large steps
  // do.
  int32_t multiprocessors = 0;
  // Unless null, it stands in for the library's, so that tests reach all around that on any GPU.
  const cuda::Fp4Kernel* fp4_kernel = nullptr;
  // Optional. bind() calls it once, if there are weights.
  std::function<WeightMemory(int64_t bytes)> weight_memory;
};

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options);
// Throws if this build has no CUDA or this machine no usable GPU.
std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options);
bool built_with_cuda();

}  // namespace lockstep
