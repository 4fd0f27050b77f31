#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/channel.h"
#include "base/error.h"
#include "net/acceptor.h"
#include "net/socket.h"
#include "preflight/finding.h"

namespace lockstep::checkup {

// The nodes of one check, each connected to node 0. A node that does not come, or that falls
// silent, is left out and recorded in troubles(), and the rest carry on.
class NodeRendezvous {
 public:
  struct Options {
    int node = 0;
    int nodes = 1;
    Endpoint leader;  // Unused on one node.
    std::string version;
    Credentials credentials;
    Milliseconds join_limit{0};
    Milliseconds step_limit{0};  // The longest that a node works between two exchanges.
  };

  // Node 0 takes its port at once.
  explicit NodeRendezvous(Options options);

  // Throws an input error on a node that node 0 turns away.
  void join();

  // Every present node's value, by node. All call it in the same order; `step` says what they have
  // just been doing.
  template <class T>
  std::map<int, T> exchange(const T& own, const std::string& step) {
    std::map<int, T> values;
    present_.clear();
    const auto check = [](std::string_view bytes) { wire::decode<T>(bytes); };
    for (const Share& share : exchange_bytes(wire::encode(own), step, check)) {
      values[share.node] = wire::decode<T>(share.bytes);
      present_.insert(share.node);
    }
    return values;
  }

  const Options& options() const { return options_; }
  // By which the others reach this node. Empty if it has met none.
  const std::string& address() const { return address_; }
  // The nodes in the last exchange.
  const std::set<int>& present() const { return present_; }
  // After an exchange, the same on every node that took part in it.
  const std::vector<preflight::Finding>& troubles() const { return troubles_; }

  struct Share {
    int32_t node = 0;
    std::string bytes;

    LOCKSTEP_WIRE_FIELDS(node, bytes)
  };

 private:
  using Check = void (*)(std::string_view);

  void wait_for_followers();
  void admit(AcceptedConnection& connection);
  void find_leader();
  void greet_leader(Clock::time_point deadline);

  std::vector<Share> exchange_bytes(const std::string& own, const std::string& step, Check check);
  std::vector<Share> collect(const std::string& own, const std::string& step, Check check);
  std::vector<Share> contribute(const std::string& own);
  void announce_wait(const std::vector<int>& nodes, const std::string& step);
  std::vector<int> missing() const;

  Options options_;
  std::optional<Acceptor> acceptor_;  // On node 0, until the others have joined.
  std::map<int, Channel> peers_;      // By node: the followers on node 0, and node 0 on a follower.
  int arrivals_ = 0;                  // Admitted or turned away.
  std::set<int> present_;
  std::string address_;
  std::vector<preflight::Finding> troubles_;
  Clock::time_point last_notice_ = Clock::now();
  int notices_ = 0;
};

}  // namespace lockstep::checkup
