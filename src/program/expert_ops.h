#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "base/ids.h"
#include "program/weight_format.h"

// MLPs, and the ops that choose, feed and move experts. ops.h explains the notation.
namespace lockstep::op {

// down * (silu(min(gate * x, limit)) . clamp(up * x, -limit, limit)). `width` is a multiple of 8,
// padded with zeros.
struct MlpWeights {
  BufferId gate_up;  // For each expert in turn, [2 * width, hidden]: the gate's rows, then up's.
  BufferId down;     // For each expert in turn, [hidden, width].
  float limit = std::numeric_limits<float>::infinity();
};

struct Mlp {
  BufferId in;  // act [rows, hidden]
  MlpWeights weights;
  BufferId out;  // act [rows, hidden]
};

enum class Scoring : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

// Chooses each row's experts, in float32. scores = scoring(in * weight^T), and experts are ranked
// by scores + bias. With several groups of consecutive experts, only the `groups_kept` whose best
// `group_top` ranks add up highest take part. Ties go to the lower index, and the ids are
// distinct and in range even if the scores are NaN. The weights are the chosen scores, divided by
// their sum + 1e-20 if `renormalise`, times `scale`.
struct Route {
  BufferId in;       // act [rows, hidden]
  BufferId weight;   // [experts, hidden]
  BufferId bias;     // Optional; float32 [1, experts]
  BufferId experts;  // int32 [rows, top_k], best first.
  BufferId weights;  // float32 [rows, top_k]
  Scoring scoring = Scoring::kSoftmax;
  int32_t groups = 1;
  int32_t groups_kept = 1;
  int32_t group_top = 1;  // 1 or 2.
  bool renormalise = false;
  float scale = 1;
  BufferId given;  // Optional; int32 [rows, top_k]: the experts to take, in place of the best.
};

// Replaces each chosen expert of row r by replica_of(table, expert_count, expert, r + first_turn).
// With a placement table, all later ops speak of those physical experts.
struct MapExperts {
  BufferId experts;  // From Route.
  BufferId table;    // int32 [layers of the stage, ...]: for each, its replica_table().
  // Optional; int32 [layers of the stage, expert_count + ranks]. Each choice adds 1 for
  // its logical expert, and 1 for the rank that holds the physical one. The counts wrap.
  BufferId loads;
  int32_t layer = 0;  // The row of both.
  int32_t expert_count = 0;
  int32_t ranks = 0;
  int32_t first_turn = 0;
};

// out[r] = shared(in[r]) + the sum of weights[r][j] * expert(in[r]) over the chosen experts that
// this rank holds, which are `count` from `first_expert` on.
struct Experts {
  BufferId in;       // act [rows, hidden]
  BufferId experts;  // From Route.
  BufferId weights;  // From Route.
  MlpWeights routed;
  MlpWeights shared;  // Optional; one MLP, of any width.
  BufferId out;       // act [rows, hidden]
  int32_t first_expert = 0;
  int32_t count = 0;
  // A GPU takes more rows than this in rounds, so its scratch does not grow with the cell. It is a
  // multiple of 64, and has room for any routing.
  int32_t round_rows = 16384;
  bool only_chosen_rows = false;  // Whether it may leave out rows that chose none of these experts.
};

// Lays out this rank's share of the lane's rows, split(tokens, shares, share), for a counted
// exchange: member after member, and for each, in order, the rows that chose any of its experts.
// Member m holds the experts split(expert_count, members, m), counted from `first_expert`.
struct Pack {
  BufferId in;            // act [tokens, hidden]
  BufferId experts;       // From Route.
  BufferId weights;       // From Route.
  BufferId places;        // int32 [tokens, top_k]: the sent row that serves each choice. -1 outside
                          // the share, for no member, and for that of an earlier choice.
  BufferId counts;        // int32 [1, members]: rows for each.
  BufferId sent;          // act [sent, hidden]
  BufferId sent_experts;  // int32 [sent, top_k]
  BufferId sent_weights;  // float32 [sent, top_k]
  int32_t expert_count = 0;
  int32_t shares = 1;
  int32_t share = 0;
  int32_t first_expert = 0;
};

// Rows for the experts. The last two are as from Route, and absent in a gathered exchange.
struct RoutedRows {
  BufferId values;  // act [rows, hidden]
  BufferId experts;
  BufferId weights;
};

// Lays out this rank's share of the lane's rows for the hop between nodes. The piece of each node
// begins with a Packet for every row, in order, that chose any of the node's experts. The stage's
// rank r holds split(expert_count, nodes * node_ranks, r).
struct WritePackets {
  RoutedRows in;     // [tokens, ...]
  BufferId places;   // int32 [tokens, nodes]: the row of `packets` that goes to each, or -1.
  BufferId counts;   // int32 [1, nodes]: packets for each.
  BufferId packets;  // int32 [rail sent, Packet::words()]
  int32_t expert_count = 0;
  int32_t node_ranks = 1;
  int32_t shares = 1;
  int32_t share = 0;
  std::optional<ScaleFormat> fp8;  // If set, values travel in E4M3, with a scale for every 128.
};

// Turns the packets that have arrived back into rows. The rest of each piece's rows choose the
// expert -1, which nobody holds, with a weight of 0; their values are not written.
struct ReadPackets {
  BufferId packets;   // int32 [rail received, Packet::words()]
  BufferId arrivals;  // int32 [1, nodes]
  RoutedRows out;     // [rail received, ...]
  bool fp8 = false;
};

// out[t] += returned[places[t][j]] for each j with a place, in that order.
struct Unpack {
  BufferId returned;  // act [sent, hidden]
  BufferId places;    // From Pack or WritePackets.
  BufferId out;       // act [tokens, hidden]
};

// The routed experts of all layers of a rank: in each, `count` from `first_expert` on.
struct HeldExperts {
  std::vector<MlpWeights> layers;  // From `first_layer` on; absent for a dense one.
  int32_t first_layer = 0;
  int32_t first_expert = 0;
  int32_t count = 0;
};

// If Batch::move copies one of these experts, lays out its weights as expert_parts() says.
struct ExportExpert {
  HeldExperts held;
  BufferId out;  // int32 [1, ...]
};

// If Batch::move copies to one of these experts, replaces its weights. If the move is in one of
// these layers, it also rewrites that layer's row of the table.
struct ImportExpert {
  HeldExperts held;
  BufferId in;     // As from ExportExpert.
  BufferId table;  // As in MapExperts.
  int32_t expert_count = 0;
};

}  // namespace lockstep::op
