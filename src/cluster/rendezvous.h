#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "cluster/membership.h"
#include "cluster/node.h"

namespace lockstep {

// The leader's port, where other nodes join and rejoin. Whatever does not speak the protocol, lacks
// the token or belongs to another run is turned away, and the cell never notices.
class Rendezvous {
 public:
  struct Arrival {
    int node = 0;
    std::string reached_at;  // This node's address, as the other has used it.
    NodeInfo info;
    std::unique_ptr<Node> link;
  };
  struct Acceptor {
    std::function<bool(int node)> vacant;
    std::function<void(Arrival)> admit;
    // A node has been refused because it disagrees with the leader or cannot take part.
    std::function<void(const Fault&)> on_conflict;
  };

  // Takes the port at once. `membership` outlives it.
  Rendezvous(const Membership& membership, const CellSpec& cell);

  void poll(const Acceptor& acceptor);
  void add_interests(std::vector<pollfd>& interests) const;
  // The cell will not start. Tells each node that has not been here yet why, for a few seconds.
  void turn_away(const Fault& fault);

 private:
  struct PendingConnection {
    Channel channel;
    std::string nonce;
    std::optional<Hello> hello;  // Once it has been welcomed.
    uint64_t ticket = 0;
    Clock::time_point arrived = Clock::now();
  };

  void accept_connections();
  // Both return whether the stranger is done with.
  bool serve(PendingConnection& pending, const Acceptor& acceptor);
  bool greet(PendingConnection& pending, Hello hello, const Acceptor& acceptor);
  void admit(PendingConnection& pending, Join join, const Acceptor& acceptor);
  std::optional<Fault> objection(const Hello& hello, const Join& join,
                                 const Acceptor& acceptor) const;
  void refuse(PendingConnection& pending, const Fault& fault);
  void warn(const std::string& text);

  const Membership& membership_;
  Welcome welcome_;
  UniqueFd listener_;
  std::list<PendingConnection> pending_;
  std::map<int, uint64_t> tickets_;  // By node.
  std::set<int> seen_;               // The nodes that have been admitted or told of a conflict.
  std::optional<Fault> closed_;
  Clock::time_point last_warning_;
};

}  // namespace lockstep
