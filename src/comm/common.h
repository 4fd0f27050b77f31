#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/range.h"
#include "base/units.h"
#include "plan/layout.h"

// What the transports share.
namespace lockstep::comm {

// As in "expert exchange of stage 0 (ranks 0-7)".
std::string describe(const Group& group);

// The groups that `rank` is in, in the order that every rank agrees on.
std::vector<GroupId> groups_of(const Layout& layout, RankId rank);

// Where pieces of these sizes lie when put end to end.
std::vector<Range> end_to_end(std::span<const int64_t> counts);
// The same for an all-to-all, where each piece may begin a room of its own.
std::vector<Range> in_rooms(std::span<const int64_t> counts, std::span<const int64_t> rooms);

// A peer that is almost done answers sooner than a sleeping CPU rank wakes. So a rank polls for
// this long first, unless its node's ranks outnumber the processors. A peer on the same machine is
// worth a longer wait, since the kernel may wake the rank on that peer's core and leave it there a
// while.
Milliseconds poll_time(const Layout& layout, RankId rank);

// Measures a wait against a deadline. Time in which this process did not run is left out, so that
// pausing a whole job does not make its ranks blame each other.
class WaitTimer {
 public:
  // The waiter sleeps no longer than this between two calls of exhausted().
  static constexpr Milliseconds kLongestSleep{100};

  explicit WaitTimer(Milliseconds deadline) : deadline_(deadline) {}

  bool exhausted();
  void reset() { *this = WaitTimer(deadline_); }
  Clock::duration waited() const { return waited_; }
  double deadline_seconds() const { return std::chrono::duration<double>(deadline_).count(); }

 private:
  Milliseconds deadline_;
  Clock::time_point last_look_ = Clock::now();
  Clock::duration waited_{0};
};

}  // namespace lockstep::comm
