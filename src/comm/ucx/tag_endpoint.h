#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "base/ids.h"
#include "comm/common.h"
#include "comm/ucx/context.h"
#include "program/position.h"

namespace lockstep::ucx {

// A send or a receive under way.
struct Message {
  RankId peer;
  bool incoming = false;
  size_t bytes = 0;
  void* request = nullptr;  // UCX's.

  bool done() const { return request == nullptr; }
};

// Tagged messages between ranks: one UCX worker and its endpoints. One thread at a time may call
// it. Messages move only during progress(). Errors are peer errors that name the other rank.
class TagEndpoint {
 public:
  // It counts messages in `counters`, which outlives it.
  TagEndpoint(const std::string& local_address, RankCounters& counters);
  TagEndpoint(const TagEndpoint&) = delete;
  ~TagEndpoint();

  std::string address() const;
  // Does nothing if the peer is connected.
  void connect(RankId peer, const std::string& address, bool same_node);

  // Messages between two ranks with the same tag match in order.
  Message send(RankId peer, uint64_t tag, std::span<const std::byte> data);
  Message receive(RankId peer, uint64_t tag, std::span<std::byte> data);
  // Counts a message as sent, and sends nothing.
  void lose(RankId peer);
  // Finds out whether it is done.
  void update(Message& message);

  // Does all that can be done without waiting, and returns whether there was anything.
  bool progress();
  // Returns when progress() may have work again, and within WaitTimer::kLongestSleep.
  void sleep();

 private:
  struct Endpoint {
    ucp_ep_h handle = nullptr;
    ucs_status_t status = UCS_OK;
  };

  std::string worker_address(uint32_t flags) const;
  Message track(Message message, ucs_status_ptr_t request);
  void count(const Message& message, bool ended);
  bool close_endpoints();

  RankCounters& counters_;
  Handle<ucp_context> context_;
  Handle<ucp_worker> worker_;
  int event_fd_ = -1;
  std::map<RankId, Endpoint> endpoints_;  // UCX keeps pointers to them.
  int64_t unfinished_ = 0;                // Messages.
  int refused_sleeps_ = 0;                // Since the last progress.
};

}  // namespace lockstep::ucx
