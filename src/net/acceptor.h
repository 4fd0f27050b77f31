#pragma once

#include <poll.h>

#include <list>
#include <string>
#include <vector>

#include "base/channel.h"
#include "net/handshake.h"

namespace lockstep {

// A connection whose dialer has passed the handshake. It waits for a reply to its hello.
struct AcceptedConnection {
  Channel channel;  // Its message limit is still the handshake's.
  SecretKind proven = SecretKind::kNone;
  std::string hello;
};

// Takes connections and runs the listener's half of the handshake on them. Its owner never sees one
// that is mute, sends garbage or lacks the secret, and a flood of those costs bounded time and
// memory. No call blocks.
class Acceptor {
 public:
  Acceptor(LinkKind kind, Credentials credentials, std::vector<UniqueFd> listeners = {})
      : kind_(kind), credentials_(std::move(credentials)), listeners_(std::move(listeners)) {}

  // Closes the present ones.
  void set_listeners(std::vector<UniqueFd> listeners) { listeners_ = std::move(listeners); }
  // For a connection that another server has accepted.
  void adopt(UniqueFd socket);

  std::vector<AcceptedConnection> poll();
  void add_interests(std::vector<pollfd>& interests) const;

 private:
  struct PendingConnection {
    Channel channel;
    ListenerHandshake handshake;
    Clock::time_point arrived = Clock::now();
  };

  // Returns whether the handshake has ended, either way.
  bool advance(PendingConnection& pending, std::vector<AcceptedConnection>& accepted);

  LinkKind kind_;
  Credentials credentials_;
  std::vector<UniqueFd> listeners_;
  std::list<PendingConnection> pending_;  // Oldest first.
  Clock::time_point last_warning_;
};

}  // namespace lockstep
