#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"

namespace lockstep {

// Memory that pieces of KV are sent from, or received into.
struct KvBuffer {
  std::shared_ptr<std::byte> memory;
  int64_t bytes = 0;
  bool on_gpu = false;
  // A peer that a piece has been exchanged with may hold the key to the whole buffer. Resetting
  // this revokes that key.
  std::shared_ptr<void> registration;
};

// Between ranks of different cells, over connections that come and go. It carries short messages,
// which land in memory of its own, and pieces, which the receiver reads from the sender's buffer by
// rendezvous. One thread at a time uses it, but any may call wake().
class KvChannel {
 public:
  using Link = Id<struct KvLinkTag, int64_t>;

  static constexpr int kMostUnsent = 256;

  struct Event {
    Link link;
    std::string bytes;
    std::string failure;           // If not empty, the link has been closed.
    std::optional<int64_t> piece;  // The serial of one that has arrived, here or at the peer.
  };

  // The first `bytes` of a buffer that is registered with this channel. The channel holds on to the
  // buffer for as long as the network may touch it, which can be after its link has been closed.
  struct Piece {
    int64_t serial = 0;
    std::shared_ptr<KvBuffer> buffer;
    int64_t bytes = 0;
  };

  virtual ~KvChannel() = default;

  virtual bool reaches_gpu_memory() const = 0;
  // Throws a system error if the network cannot use the buffer.
  virtual void register_buffer(KvBuffer& buffer) = 0;

  // Accepts connections from now on, and returns the port.
  virtual uint16_t listen() = 0;
  // `address` is numeric. It throws, or returns at once and reports a failure as an event.
  virtual Link connect(const std::string& address, uint16_t port) = 0;
  // Who is at the other end, for the log.
  virtual std::string peer_of(Link link) const = 0;
  // These five do nothing if the link has been closed. A link fails if more than kMostUnsent of its
  // messages wait for the peer to take them.
  virtual void send(Link link, std::string bytes) = 0;
  virtual void send_piece(Link link, Piece piece) = 0;
  // A piece that is not expected, with that serial and size, closes its link.
  virtual void expect_piece(Link link, Piece piece) = 0;
  virtual void forget_piece(Link link, int64_t serial) = 0;  // It is not expected any more.
  virtual void close(Link link) = 0;

  // What has happened since the last call. It does not block.
  virtual std::vector<Event> receive() = 0;
  // What to wait on before the next receive(). It becomes ready at an event or a wake().
  virtual pollfd arm() = 0;
  virtual void wake() = 0;
};

// It uses the interface that has `local_address`, which is numeric: every interface for a wildcard,
// and loopback if it is empty. Beyond loopback it also uses `rdma_port`, as in "mlx5_0:1", if any.
std::unique_ptr<KvChannel> make_ucx_kv_channel(const std::string& local_address,
                                               const std::string& rdma_port);

}  // namespace lockstep
