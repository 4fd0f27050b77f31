#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"

namespace lockstep {

// A change in which full pages a lane's prefix cache holds, for routers other than our own.
struct KvEvent {
  enum class Kind : uint8_t { kStored, kRemoved, kCleared };

  Kind kind = Kind::kCleared;
  int32_t lane = 0;
  bool on_host = false;  // The tier that the page has entered or left.
  uint64_t hash = 0;     // Of the page's tokens and all before them.
  // These two are of a page that was stored.
  std::optional<uint64_t> parent_hash;
  std::vector<Token> tokens;
};

// Runs on the leader's thread, so it must hand the event on and not block.
using KvEventSink = std::function<void(KvEvent)>;

// The keys of SGLang's and vLLM's --kv-events-config.
struct KvEventsConfig {
  bool enable_kv_cache_events = false;  // vLLM's switch. SGLang's is the publisher.
  std::optional<std::string> publisher;
  std::string endpoint = "tcp://*:5557";
  std::optional<bool> bind;  // By default the endpoint's form decides.
  std::string replay_endpoint;
  std::string topic;
  int32_t buffer_steps = 10'000;     // Batches that are kept for replay.
  int32_t hwm = 100'000;             // Batches that may wait for one subscriber.
  int32_t max_queue_size = 100'000;  // Events that may wait for the publisher's thread.
  int32_t first_rank = 0;            // Lane 0's data-parallel rank: a replica's index.
};

}  // namespace lockstep
