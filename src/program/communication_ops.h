#pragma once

#include <concepts>
#include <cstdint>
#include <optional>

#include "base/ids.h"
#include "plan/layout.h"
#include "program/expert_ops.h"
#include "program/weight_format.h"

// The ops that pass data between ranks. ops.h explains the notation.
namespace lockstep::op {

enum class Pattern : uint8_t {
  kAllReduce,  // Sums in place; `in` is `out`.
  kBroadcast,  // From the group's first member, in place.
  kGather,     // Every member's `in`, one after another, into the first member's `out`.
  kTransfer,   // From the first member of a pair to the second, in place.
  // In these two, each member owns its share of its own lane's rows: split(rows, lane_width,
  // index).
  kAllGather,      // Every member's share of `in`, one after another, into `out`.
  kReduceScatter,  // The sum of the members' `in`; each gets its share, at its place in `out`.
  // In the rest, piece m of `in` goes to member m, and piece m of `out` comes from it.
  kCounts,    // One count for each member. They size the group's next two, until the next counts.
  kDispatch,  // From sent rows to received rows.
  kReturn,    // From received rows back to sent rows.
  kMove,      // A rank's one row, to and from the ranks that StepShape::move names.
};

constexpr bool is_all_to_all(Pattern pattern) {
  return pattern >= Pattern::kCounts;
}

constexpr bool moves_shares(Pattern pattern) {
  return pattern == Pattern::kAllGather || pattern == Pattern::kReduceScatter;
}

// Begins a collective. Its buffers are off limits until the matching Finish, as are those of the
// other two ops that begin communication, Dispatch and Combine.
struct Start {
  Pattern pattern = Pattern::kAllReduce;
  GroupId group;
  BufferId in;
  BufferId out;              // Absent on the members of a gather that only send.
  bool peer_memory = false;  // Only for a lane's all-reduce. Otherwise the transport runs it.
  // Only on a rail, where the host does not count: int32 [1, members], the rows in use in each
  // piece of `in` and of `out`. A kDispatch writes the second.
  BufferId rows_to;
  BufferId rows_from;
};

enum class Hop : uint8_t {
  kDirect,  // Among all ranks of the stage. Each sends its share of its lane's tokens.
  kRail,    // The first of two hops. Each rank sends that share, as packets.
  kNode,    // The second. Each rank sends all rows that it has from its rail.
};

// What a Dispatch and the Combine after it have in common.
struct Exchange {
  ExchangeForm form = ExchangeForm::kGathered;
  GroupId group;
  int32_t capacity = 0;  // The most tokens that a rank sends.
  // Unless it is gathered or on a rail, member m holds split(expert_count, members, m), counted
  // from `first_expert`.
  int32_t expert_count = 0;
  int32_t first_expert = 0;
  Hop hop = Hop::kDirect;

  bool operator==(const Exchange&) const = default;
};

// Begins to send tokens to the ranks that hold their experts. The rows of `in` and `out` are:
//   gathered          the lane's tokens, and the stage's, which every rank then routes;
//   counted           the sent rows of a Pack, and the received rows;
//   device-initiated  the lane's tokens, and the stage's, where out.values is written only for the
//                     tokens that chose an expert of this rank.
// On a rail, in either of the last two forms, only `values` are present, and they are packets.
struct Dispatch {
  Exchange exchange;
  RoutedRows in;
  RoutedRows out;
  // Counted or on a rail: int32 [1, members], the rows for each member, and those from each.
  BufferId counts;
  BufferId arrivals;
  // Through peer memory: if set, values travel in FP8, with a scale of this format for every 128.
  std::optional<ScaleFormat> fp8;
};

// Begins to return the experts' results, whose rows are those of the last Dispatch's `out`.
//   gathered          This rank's share of `out` becomes the sum of all members' results.
//   counted           `out` gets a result for each sent row, for Unpack.
//   device-initiated  The results are added to this rank's share of `out`, in Unpack's order.
// On a rail, either form does as the counted one.
struct Combine {
  Exchange exchange;
  BufferId in;   // act [rows, hidden]
  BufferId out;  // act [rows, hidden]
  // Through peer memory: the Dispatch's in.experts and out.experts.
  BufferId sent_experts;
  BufferId received_experts;
  // On a rail: as in the Dispatch.
  BufferId counts;
  BufferId arrivals;
};

struct Finish {
  int32_t start = 0;  // The index of the op that began the communication.
};

// A backend only stamps these.
template <class Op>
concept Communication = std::same_as<Op, Start> || std::same_as<Op, Dispatch> ||
                        std::same_as<Op, Combine> || std::same_as<Op, Finish>;

}  // namespace lockstep::op
