#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/forked_ranks.h"
#include "worker/executor.h"

// Ranks that share one GPU and run Programs of little but communication.
namespace lockstep::test {

// It makes no CUDA call, after which a process could not fork ranks.
bool has_gpu();

// A private MPS daemon for the processes started meanwhile. Without one, ranks take turns slowly;
// with one, a kernel's trap ends them all.
class SharedGpu {
 public:
  SharedGpu();
  SharedGpu(const SharedGpu&) = delete;
  ~SharedGpu();

 private:
  std::string folder_ = "/tmp/lockstep-mps-XXXXXX";
};

// `tokens` is the most of one lane. With `peer_memory` it has two passes, and the second does
// through peer memory all that can be done so.
Layout gpu_layout(int lanes, int lane_width, int32_t tokens, ExchangeForm exchange,
                  bool peer_memory = true);
inline constexpr int32_t kOverNccl = 0;
inline constexpr int32_t kOverPeers = 1;

struct MoeSizes {
  int layers = 10;
  int64_t hidden = 640;
  int32_t experts = 37;
  int64_t top_k = 4;
  // Of the experts' weights. Without any, a norm of the rank's own stands in for them, whose bits
  // do not depend on how many rows there are.
  std::optional<DType> weights;
  std::optional<ScaleFormat> fp8_dispatch;
};

// Layers that do not depend on each other, so that each can be given its input.
struct Layers {
  struct Buffers {
    BufferId in;
    BufferId experts;
    BufferId weights;
    BufferId out;
  };

  Program program;
  std::vector<Buffers> buffers;
  BufferId received;  // In the last pass.
  BufferId norm;      // The weight of every norm.
};

// Each has the layout's expert exchange, with a norm in the place of the shared expert.
Layers exchange_layers(const Layout& layout, RankId rank, const MoeSizes& sizes);
// Each sums `out` over the lane.
Layers sum_layers(const Layout& layout, RankId rank, int layers, int64_t hidden);

struct GpuOptions {
  Milliseconds deadline{60'000};  // Of the waits on the device.
  bool as_if_alone = false;       // Launches kernels as on a GPU of its own.
  bool nccl = true;               // Without it, only what goes through peer memory can run.
  std::string injection;          // As in --inject-fault.
};

// For the body of ForkedRanks::run_unconnected. Its weights are random.
class GpuRank {
 public:
  GpuRank(ForkedRanks& ranks, const Program& program, const GpuOptions& options);

  // Every lane with as many tokens. It runs from a graph in the pass that has been captured.
  StepShape graph_shape(int32_t tokens) const;
  void capture(int32_t pass, int32_t tokens);
  void launch(int32_t pass, StepShape shape);
  // Whether the step has ended within a moment.
  bool poll();
  void run(int32_t pass, const StepShape& shape);

  template <class T>
  void write(BufferId buffer, int64_t rows, const T* values) {
    backend->write({buffer, 0, rows, program_[buffer].cols}, values);
  }
  std::vector<uint16_t> read(BufferId buffer, int64_t rows) const;

 private:
  const Layout& layout_;
  const Program& program_;
  SharedMemory memory_ = SharedMemory::create(sizeof(RankPage));
  std::optional<FaultInjector> injector_;
  std::optional<Executor> executor_;
  int64_t steps_ = 0;
  int32_t captured_pass_ = -1;

 public:
  RankPage& page = *new (memory_.data()) RankPage;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Transport> transport;
  std::unique_ptr<PeerLinks> peers;
};

}  // namespace lockstep::test
