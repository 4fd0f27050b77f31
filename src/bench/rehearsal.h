#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/shared_memory.h"
#include "bench/loopback.h"
#include "bench/runner.h"
#include "cluster/cache_budget.h"
#include "control/rank_page.h"
#include "program/memory.h"
#include "worker/executor.h"

namespace lockstep {

// The bytes that each part of a rank's start took on its GPU. All are 0 on the CPU.
struct MeasuredMemory {
  int64_t context = 0;
  int64_t buffers = 0;  // Weights, activations, scratch and batch, as allocated.
  int64_t links = 0;    // Held in the place of NCCL and peer memory.
  int64_t cache = 0;
  int64_t graphs = 0;  // And all else that its steps have taken since.

  int64_t total() const { return context + buffers + links + cache + graphs; }
};

struct RehearsedStep {
  Measurement measurement;  // Its one StepRecord has the ops' times. Its tokens are one lane's.
  int32_t context = 0;      // Of each sequence.
  int32_t drafts = 0;       // Of each row.
  double row_tokens = 1;    // That each row gives, by the simulated acceptance.
  std::vector<LinkLoad> loads;
};

// One rank of a cell, alone in this process, with its true Program, buffers, cache and graphs. Its
// weights and cached tokens are random, and every lane is taken to have the same batch.
class Rehearsal {
 public:
  // Throws as that rank's start would, if it does not fit.
  Rehearsal(CellSpec cell, RankId rank, const CacheBudget& budget, double routing_skew);

  // Each is cut to what the cache holds. The second fills a step with prompts of about that length.
  RehearsedStep decode(int32_t rows, int32_t context, int steps, int32_t drafts = 0);
  RehearsedStep prefill(int32_t prompt_length);

  const Layout& layout() const { return cell_.layout; }
  const Program& program() const { return shard_.program; }
  const DeviceReport& device() const { return device_; }
  double routing_skew() const { return routing_skew_; }
  PoolSizes pools() const { return pools_; }
  int64_t cache_tokens() const { return int64_t{pools_.pages} * layout().limits.page_size; }
  const MemoryAccount& account() const { return account_; }
  MeasuredMemory measured_memory() const;

 private:
  void choose_fp4_kernel();
  SyntheticRouting skew_routers(double skew);
  int64_t used_bytes() const;
  void add_windows(Batch& batch, int32_t position, int32_t context);
  void add_sequence(Batch& batch, int32_t length, int32_t context);
  void add_chain(Batch& batch, int32_t drafts, int32_t context);
  void fill_planes();
  StepOutput collect();
  RehearsedStep time(StepShape shape, Batch& batch, int steps);

  CellSpec cell_;
  Shard shard_;
  MemoryAccount account_;
  double routing_skew_ = 1;
  SharedMemory memory_ = SharedMemory::create(sizeof(RankPage));
  RankPage& page_ = *new (memory_.data()) RankPage;
  FaultInjector injector_;
  Loopback peers_;
  std::unique_ptr<Backend> backend_;
  std::optional<Executor> executor_;
  DeviceReport device_;
  MeasuredMemory measured_;
  PoolSizes pools_;
  PoolSizes taken_;   // By the batch that is being made.
  PoolSizes filled_;  // With random values.
  int64_t steps_ = 0;
};

}  // namespace lockstep
