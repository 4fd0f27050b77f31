#pragma once

#include <poll.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/ids.h"

namespace lockstep {

// Whole messages between ranks of different cells, over connections that come and go. What arrives
// lands in memory of the channel's own, so a late message can overwrite nothing. One thread at a
// time uses it, but any may call wake().
class KvChannel {
 public:
  using Link = Id<struct KvLinkTag, int64_t>;

  struct Event {
    Link link;
    std::string bytes;
    std::string failure;  // If not empty, the link has been closed.
  };

  virtual ~KvChannel() = default;

  // Accepts connections from now on, and returns the port.
  virtual uint16_t listen() = 0;
  // `address` is numeric. It throws, or returns at once and reports a failure as an event.
  virtual Link connect(const std::string& address, uint16_t port) = 0;
  // Both do nothing if the link has been closed.
  virtual void send(Link link, std::string bytes) = 0;
  virtual void close(Link link) = 0;

  // What has happened since the last call. It does not block.
  virtual std::vector<Event> receive() = 0;
  // What to wait on before the next receive(). It becomes ready at an event or a wake().
  virtual pollfd arm() = 0;
  virtual void wake() = 0;
};

// It uses the interface that has `local_address`, which is numeric: every interface for a wildcard,
// and loopback if it is empty.
std::unique_ptr<KvChannel> make_ucx_kv_channel(const std::string& local_address);

}  // namespace lockstep
