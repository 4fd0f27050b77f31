#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "plan/layout.h"
#include "program/position.h"
#include "program/program.h"

namespace lockstep {

// All that is known of one rank.
struct RankSnapshot {
  RankPosition position;
  bool owes = false;                // It has a step or a phase to finish.
  bool silent = false;              // It has shown no sign of life for too long.
  std::vector<SelfTestCall> calls;  // Only during the rehearsal.
};

// A whole cell. Both lists are indexed by rank.
struct CellSnapshot {
  const Layout& layout;
  std::span<const Program> programs;
  std::span<const RankSnapshot> ranks;
  Phase phase = Phase::kReady;
};

struct Wait {
  RankId rank;
  GroupId group;           // Invalid if it is not known.
  std::vector<RankId> on;  // Empty if every member has entered, and the transport says no more.
};

struct LostMessage {
  RankId from;
  RankId to;
};

// One rank has made a call where most of its group has made another.
struct Mismatch {
  const SelfTestCall* odd = nullptr;  // Null if it has left the call out and made no later one.
  RankId witness;
  const SelfTestCall* usual = nullptr;
};

struct Diagnosis {
  enum class Cause : uint8_t {
    kSilent,        // The culprits show no sign of life.
    kMismatch,      // They made another call than their group.
    kLostMessages,  // Messages between them were sent and never arrived.
    kStuck,         // They have work, and wait for nobody.
    kCollective,    // They are inside a collective that every member has entered.
    kUnanswered,    // All ranks have finished, so the culprits' answers went missing.
  };

  Cause cause = Cause::kStuck;
  std::vector<RankId> culprits;   // Ascending, and never empty.
  std::vector<LostMessage> lost;  // That of the earliest op first.
  Mismatch mismatch;              // Of the first culprit; it points into the snapshot.
};

// Whether the rank is inside communication, and so not the cause of its own standstill.
bool is_waiting(const CellSnapshot& cell, RankId rank);
// Of every rank that is waiting, in the order of ranks.
std::vector<Wait> find_waits(const CellSnapshot& cell);

// Compares the members' calls in a rehearsal. With no majority, both sides are named.
std::optional<Diagnosis> find_mismatch(const CellSnapshot& cell);

// Follows the waits of a cell that stands still to their root.
Diagnosis diagnose(const CellSnapshot& cell);

}  // namespace lockstep
