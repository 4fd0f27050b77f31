#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cluster/membership.h"
#include "cluster/node.h"

namespace lockstep {

// Gathers the other nodes on the leader's port. Whatever does not speak the protocol is dropped.
class Rendezvous {
 public:
  using Admit = std::function<void(int node, std::string host, std::unique_ptr<Node> link)>;

  // Takes the port at once. `membership` outlives it.
  Rendezvous(const Membership& membership, int nodes);

  // Hands each node that has arrived to `admit`. Throws, after telling the node so, if one
  // disagrees with the leader or cannot take part, and when the time to join has run out.
  void poll(const Admit& admit);
  bool complete() const { return missing_.empty(); }
  // The address by which the others reached this node.
  const std::string& address() const { return address_; }
  void add_interests(std::vector<pollfd>& interests) const;

 private:
  void greet(Channel& channel, const std::string& message, const Admit& admit);
  void check(const Join& join) const;

  const Membership& membership_;
  int nodes_;
  UniqueFd listener_;
  std::vector<Channel> strangers_;
  std::vector<int> missing_;
  std::string address_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_notice_;
};

}  // namespace lockstep
