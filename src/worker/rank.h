#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "backend/backend.h"
#include "backend/tier/page_mover.h"
#include "comm/transport.h"
#include "control/rank_messages.h"
#include "worker/executor.h"
#include "worker/expert_report.h"
#include "worker/kept_weights.h"
#include "worker/slot_table.h"
#include "worker/transfer/page_fetcher.h"
#include "worker/transfer/page_server.h"

namespace lockstep {

// One rank's model shard, device and links. It decides nothing: it does what the leader says.
class Rank {
 public:
  // `page` outlives it. `announce` tells the leader of each call of the rehearsal.
  Rank(RankSetup setup, RankPage& page, UniqueFd keeper,
       std::function<void(SelfTestCall)> announce);

  PhaseDone run_phase(const BeginPhase& begin);

  // Enqueues a step. There must be room: see full().
  void launch(const RunStep& step);
  // The oldest step in flight, if it ends within `wait`.
  std::optional<StepDone> collect(Milliseconds wait);

  // Since the cell was ready. No step may be in flight.
  ExpertLoads expert_loads();

  // Null but in a decode cell that is ready.
  PageFetcher* fetcher() { return fetcher_ ? &*fetcher_ : nullptr; }

  bool busy() const { return in_flight_ > 0; }
  bool full() const { return in_flight_ >= layout().limits.steps_in_flight; }
  bool answers_steps() const { return layout().samples(setup_.rank) || experts_; }
  // What to report of an error. A kernel that gave up on a peer looks like a fault of the device.
  Fault explain(ErrorKind kind, const std::string& message) const;

 private:
  const Layout& layout() const { return setup_.cell.layout; }

  std::string check_native_fp4();
  std::string open_transport(bool shared_gpus);
  std::string connect(std::span<const std::string> addresses);
  void rehearse();
  DeviceReport load();
  void prepare_steps(PoolSizes sizes);
  std::string open_transfers(PoolSizes sizes);
  std::optional<StepOutput> wait_for_output(Milliseconds wait);

  RankSetup setup_;
  RankPage& page_;
  std::function<void(SelfTestCall)> announce_;
  Shard shard_;
  FaultInjector injector_;
  KeptWeights kept_;
  std::deque<std::pair<int64_t, ExpertMove>> open_moves_;  // By step; only with an arena.
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Transport> transport_;  // It goes first, since it may still use buffers.
  std::unique_ptr<PageMover> mover_;
  std::optional<Executor> executor_;
  std::optional<SlotTable> slots_;
  std::optional<ExpertReport> experts_;
  std::optional<PageServer> server_;
  std::optional<PageFetcher> fetcher_;
  std::unique_ptr<PeerLinks> peers_;  // It ends the waits of kernels, before others wait for those.
  ExpertLoads warm_up_loads_;         // Of rows that are all alike, and say nothing of the traffic.
  int in_flight_ = 0;
  Clock::time_point step_began_;  // Of the oldest in flight.
};

}  // namespace lockstep
