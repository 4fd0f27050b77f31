#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "control/rank_messages.h"
#include "program/position.h"

// What the leader and a node's supervisor say to each other.
namespace lockstep {

// Something that all nodes must agree on: a flag, or a digest of the model's files.
struct Fact {
  std::string name;
  std::string value;

  LOCKSTEP_WIRE_FIELDS(name, value)
};

inline constexpr uint64_t kJoinMagic = 0x70657473'6b636f6cULL;  // "lockstep"

// A follower's first message. Its form never changes, so that different builds can be told apart.
struct Join {
  uint64_t magic = kJoinMagic;
  int32_t node = 0;
  std::string host;
  std::vector<Fact> facts;  // What it leaves out, it inherits from the leader.
  std::string failure;      // Why it cannot take part, if so.

  LOCKSTEP_WIRE_FIELDS(magic, node, host, facts, failure)
};

// The leader's last message. Its form never changes either.
struct Shutdown {
  std::optional<Fault> fault;  // None after a clean stop.

  LOCKSTEP_WIRE_FIELDS(fault)
};

struct Launch {
  CellSpec cell;

  LOCKSTEP_WIRE_FIELDS(cell)
};

// For the node's ranks of one lane, or of all. With no command it only shows the leader alive.
struct Relay {
  std::optional<int32_t> lane;
  std::string command;  // An encoded RankCommand.

  LOCKSTEP_WIRE_FIELDS(lane, command)
};

using NodeCommand = std::variant<Shutdown, Launch, Relay>;

struct FromRank {
  RankId rank;
  RankReport report;

  LOCKSTEP_WIRE_FIELDS(rank, report)
};

// The rank's process has ended.
struct RankExited {
  RankId rank;
  std::string how;  // As in "was killed by signal 9 (Killed)".

  LOCKSTEP_WIRE_FIELDS(rank, how)
};

// Sent several times a second, and before any Fault or RankExited.
struct Heartbeat {
  std::vector<Position> positions;  // Of the node's ranks, in order.

  LOCKSTEP_WIRE_FIELDS(positions)
};

using NodeReport = std::variant<FromRank, RankExited, Heartbeat>;

}  // namespace lockstep
