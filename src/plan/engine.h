#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "plan/cell_command.h"
#include "plan/progress.h"
#include "plan/request.h"

namespace lockstep {

// Only kReady is healthy. While stalled, recovering, paused or sleeping, requests are accepted and
// wait. A draining cell finishes the requests that it has, and refuses new ones.
enum class CellState : uint8_t {
  kStarting,
  kReady,
  kStalled,
  kRecovering,
  kPaused,
  kSleeping,
  kFailed,
  kDraining
};

constexpr const char* name_of(CellState state) {
  constexpr std::array kNames = {"starting", "ready",    "stalled", "recovering",
                                 "paused",   "sleeping", "failed",  "draining"};
  return kNames.at(static_cast<size_t>(state));
}

struct RankStatus {
  RankId rank;
  int32_t node = 0;
  std::string host;  // Empty until its node has joined.
  int32_t pid = 0;
  Phase phase = Phase::kJoin;
  int64_t step = 0;
  std::string op;  // As in "layers.7.moe.combine"; empty before the first step.
  // Time spent inside communication, over all epochs, estimated from samples of its position. In a
  // group, the rank that waits least is the one that the others wait for.
  double wait_seconds = 0;
  int32_t lane = 0;
  int32_t stage = 0;
  int64_t network_bytes = 0;  // That a CPU rank has sent to other nodes in this epoch.
};

struct Incident {
  std::string kind;           // As in "rank_crashed".
  std::vector<RankId> ranks;  // The culprits, not the ranks that waited for them.
  int64_t step = 0;
  std::string op;
  std::string message;
  std::vector<std::string> hosts;  // Of the culprits.
  int32_t layer = -1;              // Of `op`; -1 if it belongs to none.
  std::vector<std::string> waits;  // Who waits for whom, a sentence each.
  std::string advice;
  uint32_t epoch = 0;
  double time = 0;               // Of the verdict, in seconds since 1970.
  std::string outcome = "open";  // Later "resolved" (by itself), "restarted" or "failed".
  std::string file;              // On node 0; empty if none was written.
};

// Summed over lanes.
struct LoadStatus {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t used_tokens = 0;  // In pages that are held.
  int64_t cache_tokens = 0;
  int64_t retractions = 0;
  // In pages that only the prefix cache keeps, on the device and in the host tier.
  int64_t idle_tokens = 0;
  int64_t host_tokens = 0;
  // Since the epoch began.
  int64_t reused_tokens = 0;
  int64_t reloaded_tokens = 0;  // Those of them that came back from the host tier.
  int64_t evicted_tokens = 0;   // From the device.
  // Between a prefill cell and a decode cell, on either side. The first is of this moment.
  int64_t open_transfers = 0;
  int64_t transferred_tokens = 0;
  int64_t failed_transfers = 0;
  // Under speculation, since the epoch began: decoding rows, and the drafts that they accepted.
  int64_t verifications = 0;
  int64_t accepted_drafts = 0;
  // Of all window groups together.
  int64_t window_tokens = 0;
  int64_t window_used_tokens = 0;  // Held or reserved for requests.
  int64_t window_idle_tokens = 0;  // Of the rest, those that checkpoints keep.
};

// How evenly the experts' work was spread in the latest hundred steps or so. It is all zeros until
// that is known, and empty without a placement table.
struct BalanceStatus {
  std::vector<double> rank_loads;  // Each rank's tokens, over the mean of its stage.
  double imbalance = 0;            // The same for each layer's busiest rank, averaged over layers.
  int64_t moved_experts = 0;       // In all.
};

struct CellStatus {
  CellState state = CellState::kStarting;
  uint32_t epoch = 0;
  std::vector<RankStatus> ranks;
  std::vector<Incident> incidents;  // The latest hundred or so, oldest first.
  LoadStatus load;
  int64_t incidents_total = 0;
  int64_t restarts = 0;
  std::vector<int32_t> missing_nodes;   // Those that the cell is waiting for.
  std::vector<int32_t> left_out_nodes;  // Those that it serves without.
  // For each MoE layer of the last stage: how many of one rank's experts the latest step used.
  std::vector<int32_t> experts_touched;
  BalanceStatus balance;
  std::string weight_version = kDefaultWeightVersion;
  // By a command. Unlike `state`, these hold through a failure.
  bool paused = false;
  bool sleeping = false;
};

// A cell as its front sees it. Every method may be called from any thread and returns at once.
class Engine {
 public:
  // Runs on the engine's thread, so it must hand the update on and not block.
  using Sink = std::function<void(RequestUpdate)>;

  virtual ~Engine() = default;

  virtual CellState state() const = 0;
  virtual CellStatus status() const = 0;
  // Until the cell is ready, cache_tokens is not known and stands at the context length.
  virtual RequestLimits limits() const = 0;

  // Throws what check_request throws, or a peer error while the cell drains. Otherwise `sink` gets
  // updates until one has `finish`, and is then destroyed. A request that comes before the cell is
  // ready waits for it, and one that is open during a restart continues after it.
  virtual RequestId submit(Request request, Sink sink) = 0;
  // Does nothing if the request has ended.
  virtual void cancel(RequestId id) = 0;
  // No later request reuses a prefix that is cached now. Running requests are not disturbed.
  virtual void flush_cache() {}
  virtual void run_command(const CellCommand& command) {
    command.on_done({"this engine takes no commands"});
  }
  // In a Sink, that of the weights which made the update's tokens. It lives as long as the engine.
  virtual std::string_view weight_version() const { return kDefaultWeightVersion; }
};

}  // namespace lockstep
