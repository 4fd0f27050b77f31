#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/ids.h"
#include "plan/progress.h"
#include "plan/request.h"

namespace lockstep {

enum class CellState : uint8_t { kStarting, kReady, kStalled, kRecovering, kFailed };

struct RankStatus {
  RankId rank;
  int32_t node = 0;
  std::string host;  // Empty until its node has joined.
  int32_t pid = 0;
  Phase phase = Phase::kJoin;
  int64_t step = 0;
  std::string op;  // As in "layers.7.moe.combine"; empty before the first step.
};

struct Incident {
  std::string kind;           // As in "rank_crashed".
  std::vector<RankId> ranks;  // The culprits, not the ranks that waited for them.
  int64_t step = 0;
  std::string op;
  std::string message;
};

// Summed over lanes.
struct LoadStatus {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t used_tokens = 0;  // In pages that are held.
  int64_t cache_tokens = 0;
  int64_t retractions = 0;
};

struct CellStatus {
  CellState state = CellState::kStarting;
  uint32_t epoch = 0;
  std::vector<RankStatus> ranks;
  std::vector<Incident> incidents;
  LoadStatus load;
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

  // Throws what check_request throws. Otherwise `sink` gets updates until one has `finish`, and
  // is then destroyed. A request that comes before the cell is ready waits for it.
  virtual RequestId submit(Request request, Sink sink) = 0;
  // Does nothing if the request has ended.
  virtual void cancel(RequestId id) = 0;
};

}  // namespace lockstep
