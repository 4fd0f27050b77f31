#pragma once

#include <cstdint>

namespace lockstep::grammar {

// How long a thread can spare for a grammar that has not been compiled yet.
enum class WorkAllowance : uint8_t {
  kNone,
  kBrief,  // Some milliseconds, which nearly every grammar needs at most.
  kFull,   // It may be seconds.
};

}  // namespace lockstep::grammar
