#pragma once

#include <array>
#include <type_traits>

#include "plan/progress.h"
#include "program/position.h"

namespace lockstep {

// The memory that a supervisor owns and one of its ranks writes. It outlasts the rank.
struct RankPage {
  Progress progress;  // First, so that it starts a page.
  alignas(64) RankCounters counters;
  std::array<char, 256> reading;       // RankPosition::reading. Its last byte is always 0.
  std::atomic<bool> distrusts_keeper;  // The rank's next process should get a new one.
};

static_assert(std::is_trivially_destructible_v<RankPage>);

}  // namespace lockstep
