#pragma once

#include <span>
#include <string>
#include <vector>

#include "doctor/link_probe.h"
#include "doctor/meeting.h"
#include "preflight/agreement.h"

namespace lockstep::checkup {

struct LinkEnd {
  int32_t node = 0;
  int32_t index = 0;  // The GPU, or the CPU rank.

  auto operator<=>(const LinkEnd&) const = default;
};

struct Link {
  LinkEnd from;
  LinkEnd to;
  LinkSpeed speed;
  std::string error;  // Empty if it was measured.

  bool within_node() const { return from.node == to.node; }
};

// The links to measure, in rounds that use no end twice. Within a node, each of `local_ranks` meets
// its neighbours. Between every two nodes, each of the first `rails` meets its counterpart.
std::vector<std::vector<Link>> plan_rounds(const std::vector<int>& nodes, int local_ranks,
                                           int rails);

// Runs each link's ends as new processes, so that one that hangs or crashes spoils no other. All
// nodes pass the same arguments and get the same result.
std::vector<Link> measure_links(NodeRendezvous& meeting, std::span<const preflight::Member> members,
                                bool on_gpus);

// Links that failed, or that are far slower than their like.
std::vector<preflight::Finding> judge_links(std::span<const Link> links, bool on_gpus);

// As in "node 0 GPU 3 - node 1 GPU 3".
std::string describe(const Link& link, bool on_gpus);

}  // namespace lockstep::checkup
