#pragma once

#include <poll.h>

#include <functional>
#include <future>
#include <optional>
#include <string>
#include <thread>

#include "base/channel.h"
#include "net/handshake.h"
#include "net/socket.h"

namespace lockstep {

struct DialOptions {
  Endpoint endpoint;
  LinkKind kind = LinkKind::kNode;
  Credentials credentials;
  std::string hello;
  Milliseconds connect_limit{0};        // For each address of the host.
  Milliseconds limit{0};                // For everything, up to the reply.
  uint32_t message_limit = UINT32_MAX;  // From the reply on.
  // Runs on the new socket before the handshake, on a thread that may outlive the Dialer. It may
  // block, throw or be empty.
  std::function<void(int socket)> prepare;
};

// A connection whose listener has passed the handshake and replied to the hello.
struct DialedConnection {
  Channel channel;
  SecretKind proven = SecretKind::kNone;
  std::string reply;
};

// One attempt to connect and run the dialer's half of the handshake. It sends nothing until the
// listener has sent a challenge. Resolving a name can block for long, so the connection is made on
// another thread. It may be destroyed at any time.
class Dialer {
 public:
  explicit Dialer(DialOptions options);
  ~Dialer();

  // Nothing until it has succeeded, after which the Dialer is spent. Throws a peer error if another
  // attempt may do better, and an input error if the two ends do not fit.
  std::optional<DialedConnection> poll();
  pollfd interest() const;
  // Polls to the end, but throws a peer error as soon as `interrupted`, if given, holds.
  DialedConnection wait(const std::function<bool()>& interrupted = {});

 private:
  std::optional<DialedConnection> converse(Channel& channel);

  DialerHandshake handshake_;
  uint32_t message_limit_;
  Milliseconds limit_;
  Clock::time_point start_ = Clock::now();
  std::future<UniqueFd> socket_;
  UniqueFd thread_ended_;  // A pipe, whose other end the thread closes.
  std::thread thread_;
  std::optional<Channel> channel_;
};

}  // namespace lockstep
