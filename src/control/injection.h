#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.h"
#include "plan/layout.h"
#include "plan/progress.h"
#include "plan/request.h"
#include "program/program.h"

namespace lockstep {

// A fault that the operator has asked for with --inject-fault. docs/failures.md lists the forms.
struct Injection {
  enum class Kind : uint8_t { kCrash, kFreeze, kHang, kDrop, kDevice, kSkip, kResize, kSlow };
  static constexpr uint32_t kEveryEpoch = 0;

  Kind kind = Kind::kCrash;
  RankId rank{0};  // Invalid for the leader's own thread.
  Phase phase = Phase::kReady;
  int64_t step = 1;        // The first in which it may strike; in the rehearsal, the round.
  std::string op;          // Empty for the first op that it can strike.
  RankId peer;             // Whose messages are dropped; invalid for everyone's.
  Token token = kNoToken;  // If set, it strikes only steps that have this token as an input.
  uint32_t epoch = 1;
  double seconds = 0;  // Of a hang, where 0 is for ever, or of a slow load.
  std::string text;    // As it was written.

  bool applies_in(uint32_t any) const { return epoch == kEveryEpoch || epoch == any; }
  // It strikes the thread that moves KV between cells, and `step` counts the pieces moved.
  bool strikes_transfer() const { return op == "transfer"; }
  bool alters_collectives() const {
    return kind == Kind::kDrop || kind == Kind::kSkip || kind == Kind::kResize;
  }

  LOCKSTEP_WIRE_FIELDS(kind, rank, phase, step, op, peer, token, epoch, seconds, text)
};

// From "KIND,key=value,...". Both throw an input error that says what would do.
Injection parse_injection(std::string_view text);
// Throws if the fault could never strike. `programs` is indexed by rank.
void check_injection(const Injection& injection, const Layout& layout,
                     std::span<const Program> programs);

// For each pass of its rank's Program, the op at which it strikes, or kNoOp if there is none.
std::vector<int32_t> targets_of(const Injection& injection, const Program& program);

// Sleeps for that long, or for ever if it is 0.
void hang_for(double seconds);

}  // namespace lockstep
