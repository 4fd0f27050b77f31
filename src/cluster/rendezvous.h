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
#include "net/acceptor.h"

namespace lockstep {

// The leader's port, where other nodes join and rejoin. Once every node has joined, membership is
// closed: a newcomer is told nothing of the cell unless it asks for the place of a node that is
// lost.
class Rendezvous {
 public:
  struct Arrival {
    int node = 0;
    std::string reached_at;  // This node's address, as the other has used it.
    NodeInfo info;
    std::unique_ptr<Node> link;
  };
  struct Callbacks {
    std::function<bool(int node)> vacant;
    std::function<void(Arrival)> admit;
    // A node has been refused because it disagrees with the leader or cannot take part.
    std::function<void(const Fault&)> on_conflict;
    std::function<void(int node, const std::string& host, const DownloadStatus&)> on_download;
  };

  // Takes the port at once. `membership` outlives it.
  Rendezvous(const Membership& membership, const CellSpec& cell);

  // From now on, nodes are told this in place of being welcomed.
  void set_own_download(const DownloadStatus& status) { own_download_ = status; }
  void poll(const Callbacks& callbacks);
  void add_interests(std::vector<pollfd>& interests) const;
  // The cell will not start. Tells each node that has not been here yet why, for a few seconds.
  void turn_away(const Fault& fault);

 private:
  // A node that has been sent its Welcome, and is checking itself.
  struct JoiningNode {
    Channel channel;
    Hello hello;
    std::string rejoin_ticket;
    Clock::time_point welcomed = Clock::now();
  };

  void on_hello(Channel channel, Hello hello, const Callbacks& callbacks);
  std::optional<Fault> objection_to(const Hello& hello, const Callbacks& callbacks) const;
  // Returns whether the node has been admitted, refused or given up.
  bool await_join(JoiningNode& joining, const Callbacks& callbacks);
  std::optional<Fault> objection_to(const Hello& hello, const Join& join,
                                    const Callbacks& callbacks) const;
  void refuse(Channel& channel, int node, const Fault& fault, const Callbacks& callbacks);
  bool has_formed() const { return std::ssize(rejoin_tickets_) + 1 == welcome_.layout.nodes; }

  const Membership& membership_;
  Welcome welcome_;
  Acceptor acceptor_;
  bool on_every_interface_ = false;
  std::set<std::string> reached_at_;  // The addresses of this node that members have used.
  std::list<JoiningNode> joining_;
  std::map<int, std::string> rejoin_tickets_;  // By node.
  std::set<int> seen_;            // The nodes that have been admitted or told of a conflict.
  std::optional<Fault> failure_;  // Why the cell will not start.
  std::optional<DownloadStatus> own_download_;
};

}  // namespace lockstep
