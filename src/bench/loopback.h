#pragma once

#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "bench/synthetic_routing.h"
#include "comm/peer/peer_links.h"
#include "comm/transport.h"
#include "plan/step.h"

namespace lockstep {

// One communication of a rank: on each kind of link, the larger of what it sends and receives.
struct LinkLoad {
  double within_node = 0;
  double between_nodes = 0;
  bool spans_nodes = false;
  int32_t background_op = kNoOp;  // The op that began it, if the device computes on meanwhile.
};

// Stands in for all of a rank's peers. What the rank sends is copied away on its device, and as
// many bytes as would arrive are copied in from a pool of random values. It waits for nothing.
class Loopback final : public Transport, public PeerLinks {
 public:
  // Adds the pools to `program`. They are padded to `bytes`, so that a rehearsal holds as much
  // memory as the real links would. The references outlive it.
  Loopback(const Layout& layout, Program& program, SyntheticRouting routing, int64_t bytes);

  int64_t pool_bytes() const;
  // Once `backend`, which outlives it, has bound the program.
  void fill_pools(Backend& backend);
  // Before each step, and only after those of another shape have ended. It forgets the loads.
  void begin_step(const StepShape& shape);
  const std::vector<LinkLoad>& loads() const { return loads_; }

  Ticket start(const Collective& collective) override;
  void all_reduce(int32_t op, const Collective& collective) override;
  void send(int32_t op, const ExchangeBuffers& rows) override;
  void receive(int32_t op, const ExchangeBuffers& rows) override;
  void combine(int32_t op, const ExchangeBuffers& rows) override;

  std::string address() override { return {}; }
  void connect(std::span<const std::string> /*addresses*/) override {}
  std::string map_inboxes(std::span<const std::string> /*addresses*/) override { return {}; }
  void finish(Ticket /*ticket*/) override {}
  void check() override {}

 private:
  // `over_peers` tells our own kernels over peer memory from a library's collective.
  void copy_out(const void* from, int64_t bytes, bool over_peers = false);
  void copy_in(void* to, BufferId pool, int64_t bytes, bool over_peers = false);
  BufferId pool_of(DType dtype) const { return dtype == DType::kF32 ? floats_ : activations_; }
  int own_node() const { return program_.rank.value % layout_.stage_width() / layout_.rails(); }
  Range experts_on(int node) const;
  void fill_rail_pool();
  // By member of the rail: the rows that this rank gets from it, or else sends to it.
  std::vector<int32_t> rail_rows(MicroBatch part, bool arriving) const;
  void answer_counts(const Collective& collective);
  void cross_rail(const Collective& collective);
  // Both lists are by member.
  void add_pairs(const Group& group, const std::vector<int64_t>& sent,
                 const std::vector<int64_t>& received);
  void add_ring(const Group& group, int64_t bytes);
  int64_t arriving_rows(const ExchangeBuffers& rows) const;
  int64_t add_exchange(int32_t op, const ExchangeBuffers& rows, int64_t row_bytes);

  const Layout& layout_;
  const Program& program_;
  SyntheticRouting routing_;
  double hit_rate_;                 // Of tokens, the part that choose this rank's experts,
  std::vector<double> node_rates_;  // and those of each node of its stage.
  bool whole_pieces_;               // Whether the hop between nodes must do without GIN.
  Backend* backend_ = nullptr;
  std::vector<BufferId> pools_;
  BufferId activations_;
  BufferId floats_;
  BufferId choices_;
  BufferId own_choices_;
  BufferId logical_choices_;
  BufferId first_positions_;  // Zeros: the one selection of keys that suits every token.
  BufferId packets_;
  const op::WritePackets* packing_ = nullptr;  // Null with one hop.
  BufferId rail_arrivals_;
  BufferId sink_;
  StepShape shape_;
  uint64_t copies_ = 0;
  std::vector<LinkLoad> loads_;
};

}  // namespace lockstep
