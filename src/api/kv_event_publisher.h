#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "plan/kv_event.h"

namespace lockstep {

// Publishes a cell's KV events as SGLang and vLLM do: batches in MessagePack, on one ZeroMQ PUB
// socket for each lane, with a ROUTER socket beside it that replays recent ones. A thread of its
// own does all the work, and no subscriber can hold that up.
class KvEventPublisher {
 public:
  // Throws if an endpoint cannot be used. `host_medium` is the engine's name for the host tier.
  KvEventPublisher(const KvEventsConfig& config, int32_t lanes, std::string host_medium);
  ~KvEventPublisher();  // Sends what is still queued.

  // Any thread may call it, and it does not block.
  void publish(KvEvent event);

 private:
  class Worker;
  std::unique_ptr<Worker> worker_;
};

}  // namespace lockstep
