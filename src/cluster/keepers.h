#pragma once

#include <list>
#include <map>
#include <memory>

#include "base/child_process.h"
#include "base/ids.h"
#include "base/range.h"

namespace lockstep {

// The keeper processes of a node, one for each rank (see worker/keeper_process.h). They outlast
// epochs and the connection to the leader, but not this object, or the thread that calls it.
class Keepers {
 public:
  Keepers() = default;
  Keepers(const Keepers&) = delete;
  ~Keepers() { retain({}); }

  // A socket to the rank's keeper, for its next process. Starts a keeper if there is none.
  UniqueFd connect(RankId rank);
  // Kills the rank's keeper, and so frees its weights once the rank has gone too.
  void discard(RankId rank);
  // Discards those of all other ranks.
  void retain(Range ranks);
  // Discards those that have ended or are stopped, and logs each.
  void discard_lost();

  bool empty() const { return keepers_.empty(); }
  // Whether one that was discarded a moment ago may still hold its memory.
  bool any_dying();

 private:
  std::map<RankId, std::unique_ptr<ChildProcess>> keepers_;
  std::list<std::unique_ptr<ChildProcess>> dying_;
};

}  // namespace lockstep
