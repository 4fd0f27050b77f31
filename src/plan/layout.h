#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/ids.h"
#include "base/range.h"
#include "base/wire.h"
#include "plan/cache_group.h"
#include "plan/speculation.h"

namespace lockstep {

enum class Device : uint8_t { kCpu, kCuda };

// A decode cell has a prefill cell compute its prompts. Either can also serve a request alone.
enum class CellRole : uint8_t { kWhole, kPrefill, kDecode };

// What matrices are rounded to while they load.
enum class Quantization : uint8_t { kNone, kInt8, kInt4 };

enum class Numerics : uint8_t {
  kFastest,  // Kernels and collectives split each sum as suits the step.
  // The order of every sum depends on nothing but a token's own request. Attention still differs
  // between a prompt's positions and generated ones, so neither is ever computed as the other.
  kDeterministic,
};

// How tokens reach the experts of other lanes. Only kGathered can serve sliced experts.
enum class ExchangeForm : uint8_t {
  kGathered,  // All-gather, then reduce-scatter. Its sizes are known ahead, so graphs can hold it.
  kCounted,   // The hosts exchange counts; then a token goes only to the ranks of its experts.
  kDeviceInitiated,  // The same, but rows go to fixed places, and no count reaches a host.
};

std::string_view name_of(ExchangeForm form);

// The most ranks of a group that communicates through peer memory.
inline constexpr int kMostPeers = 8;
inline constexpr int64_t kMostPeerSumBytes = 4 << 20;
inline constexpr int kMostRailNodes = 128;

// What ranks do by writing into each other's memory, in the steps where no lane has more tokens
// than this. With 0, it always goes through the transport.
struct PeerPaths {
  int32_t all_reduce_tokens = 0;
  int32_t exchange_tokens = 0;

  bool any() const { return all_reduce_tokens > 0 || exchange_tokens > 0; }

  LOCKSTEP_WIRE_FIELDS(all_reduce_tokens, exchange_tokens)
};

// How ranks communicate in one class of steps. Every Program has a pass for each class.
struct PassSpec {
  int32_t max_tokens = 0;  // Of any lane.
  ExchangeForm exchange = ExchangeForm::kGathered;
  bool peer_all_reduce = false;
  bool moves_experts = false;  // Its steps have no tokens.
  // Unless 0, it is for decode steps with at least so many tokens in some lane, and runs them as
  // two micro-batches: one computes while the other's rows travel between nodes.
  int32_t overlap_tokens = 0;
};

// The index of the pass that moves experts, if there is one.
inline constexpr int32_t kMovePass = 1;

// The index of the last of `passes` that computes a lane of so many tokens.
int32_t choose_pass(std::span<const PassSpec> passes, int32_t tokens, bool only_decodes);

// The model's experts are the logical ones. With a placement table, the ranks of a stage hold
// physical experts instead, each of which is a copy of any logical one.
struct Balancing {
  int32_t physical_experts = 0;  // In each layer; 0 without a table.
  int32_t interval = 0;          // Steps between rebalancings; 0 if experts never move.
  int32_t layers_per_step = 0;   // How many layers' experts may move between two steps.

  bool has_table() const { return physical_experts > 0; }

  LOCKSTEP_WIRE_FIELDS(physical_experts, interval, layers_per_step)
};

// The bounds that size buffers and that the scheduler keeps to. Counts are per lane.
struct Limits {
  int32_t page_size = 16;       // Tokens in a page.
  int32_t context_length = 0;   // Prompt and output of one request together.
  int32_t max_running = 0;      // Slots, and so sequences in one step.
  int32_t max_step_tokens = 0;  // Tokens in one step; at least max_running.
  int32_t max_samples = 0;      // Rows of logits in one step; at least max_running.
  int32_t steps_in_flight = 2;
  int32_t max_prompt_tokens = INT32_MAX;  // Of one step's tokens, those in prompt chunks.
  int32_t max_drafts = 0;                 // Of one step's tokens and samples, those of drafts.
  std::vector<WindowGroup> windows;       // The cache groups after the first.

  int32_t max_decode_rows() const { return max_running + max_drafts; }

  LOCKSTEP_WIRE_FIELDS(page_size, context_length, max_running, max_step_tokens, max_samples,
                       steps_in_flight, max_prompt_tokens, max_drafts, windows)
};

// The decode steps that one graph serves.
struct GraphShape {
  int32_t bucket = 0;
  int32_t draft_rounds = 0;

  // Each row has room for as many drafts as the step makes.
  int32_t tokens() const { return bucket * (draft_rounds + 1); }
};

// How a lane uses its pages.
struct CachePolicy {
  bool reuse_prefixes = false;
  bool longest_prefix_first = false;  // Otherwise requests are admitted in order of arrival.
  double conservativeness = 1;        // Scales the room that admission keeps for output.
  // The tier in host memory, under the device's pool. A size in tokens overrides the ratio.
  double host_ratio = 0;
  int64_t host_tokens = 0;
  int32_t host_windows = 0;  // With host_tokens. See PoolSizes.
  bool poison = false;  // Whether freed pages are filled with NaN, which exposes any later use.
  // Whether a page is copied to the host tier as soon as it is full, and so outlasts a failure. It
  // needs a tier larger than the pool, and a model without window groups.
  bool write_through = true;

  LOCKSTEP_WIRE_FIELDS(reuse_prefixes, longest_prefix_first, conservativeness, host_ratio,
                       host_tokens, host_windows, poison, write_through)
};

// Ranks that communicate. Every group exists before the first step.
struct Group {
  std::string purpose;  // For messages, as in "lane 1 of stage 0".
  std::vector<RankId> members;

  int size() const { return static_cast<int>(members.size()); }
  int index_of(RankId rank) const;  // -1 if it is no member.

  LOCKSTEP_WIRE_FIELDS(purpose, members)
};

// Where a rank sits. Ranks count through `index` first, then `lane`, then `stage`.
struct Place {
  int stage = 0;
  int lane = 0;
  int index = 0;  // Within its lane and stage. Index 0 of the last stage samples.
};

// What the launch flags resolve to, once, on the leader. Every rank holds the same value.
struct Layout {
  Device device = Device::kCpu;
  DType activation_dtype = DType::kF32;  // float32 on the CPU, bfloat16 on CUDA.
  DType cache_dtype = DType::kF32;
  Quantization quantization = Quantization::kNone;
  Numerics numerics = Numerics::kFastest;
  // Whether the GPUs' FP4 tensor cores are in use (program/native_fp4.h). A cell learns that as it
  // starts.
  bool native_fp4 = false;
  CellRole role = CellRole::kWhole;

  int32_t nodes = 1;
  std::vector<int32_t> left_out_nodes;  // Ascending. They hold no rank; never node 0.
  int32_t lanes = 1;                    // Data-parallel attention groups.
  int32_t lane_width = 1;               // Tensor-parallel ranks of one lane in one stage.
  int32_t expert_sets = 1;  // A stage's ranks form this many sets, each with its own experts;
                            // within a set every expert is sliced.
  ExchangeForm exchange = ExchangeForm::kGathered;  // Through the transport: gathered or counted.
  // If more than 1, a stage has so many nodes, and tokens reach their experts in two hops: along a
  // rail, once to each node that needs them, and then within that node.
  int32_t rail_nodes = 1;
  PeerPaths peer_paths;
  Balancing balancing;
  int32_t overlap_tokens = 0;  // As in PassSpec. It needs a device-initiated hop between nodes.
  std::vector<Range> stage_layers;
  std::vector<Group> groups;  // Indexed by GroupId; only those of two ranks or more.

  Limits limits;
  CachePolicy cache;
  Speculation speculation;
  std::vector<int32_t> graph_buckets;  // Ascending decode batch sizes; empty without graphs.
  int32_t reported_top_k = 0;  // Unless 0, requests may ask for each token's so many experts.

  bool deterministic() const { return numerics == Numerics::kDeterministic; }
  int stages() const { return static_cast<int>(stage_layers.size()); }
  int stage_width() const { return lanes * lane_width; }
  int world_size() const { return stages() * stage_width(); }
  int rails() const { return stage_width() / rail_nodes; }

  Place place_of(RankId rank) const;
  RankId rank_at(Place place) const;
  int nodes_with_ranks() const { return nodes - static_cast<int>(left_out_nodes.size()); }
  bool has_ranks_on(int node) const;
  Range ranks_of_node(int node) const;
  int node_of(RankId rank) const;
  std::vector<int> nodes_of_lane(int lane) const;  // Ascending.
  bool samples(RankId rank) const;
  bool reports_experts(Place place) const { return reported_top_k > 0 && place.index == 0; }

  // Each is invalid where the group would hold one rank.
  GroupId lane_group(Place place) const;
  GroupId stage_group(Place place) const;  // Also invalid if two hops leave it nothing to do.
  GroupId link_to_next_stage(Place place) const;  // This rank, then the one that it feeds.
  // For the two hops. A rail has the rank at the same place on each node of a stage.
  GroupId rail_group(Place place) const;
  GroupId node_group(Place place) const;

  PoolSizes host_pools(PoolSizes device) const;  // Of each lane.

  // For each bucket, one for each number of draft rounds whose drafts fit the limits.
  std::vector<GraphShape> graphs() const;

  // The first takes any step and uses only the transport. The one that moves experts follows, and
  // then those for smaller steps, and last the one with micro-batches.
  std::vector<PassSpec> passes() const;
  // Drops the passes for smaller steps, and the graphs unless they can hold the first pass.
  void give_up_peer_memory();

  uint64_t hash() const;

  LOCKSTEP_WIRE_FIELDS(device, activation_dtype, cache_dtype, quantization, numerics, native_fp4,
                       role, nodes, left_out_nodes, lanes, lane_width, expert_sets, exchange,
                       rail_nodes, peer_paths, balancing, overlap_tokens, stage_layers, groups,
                       limits, cache, speculation, graph_buckets, reported_top_k)
};

// The groups of `layout`, from its stages, lanes, lane width, rails and balancing.
std::vector<Group> make_groups(const Layout& layout);

}  // namespace lockstep
