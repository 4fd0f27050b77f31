#include <map>

#include "backend/cuda/handles.h"
#include "base/log.h"
#include "base/wire.h"
#include "comm/nccl/communicator.h"
#include "comm/nccl/gin_rail.h"
#include "comm/nccl/ordered_sum.h"
#include "comm/nccl_settings.h"
#include "program/exchange.h"

namespace lockstep {
namespace {

using comm::Communicator;

constexpr Transport::Ticket kEnqueued = -1;

// It is less than the time after which the leader takes a starting cell for stalled.
constexpr Milliseconds kGinProbeLimit{5000};

// An address is a list of these, one for each group whose first member the rank is.
struct GroupKey {
  GroupId group;
  std::string id;
  std::string gin_id;  // Of a rail's second communicator.

  LOCKSTEP_WIRE_FIELDS(group, id, gin_id)
};

// Everything goes on the backend's stream, which orders the communicators among themselves and
// against compute. So finish() has work only where the network adapter moves rows by itself.
class NcclTransport final : public Transport {
 public:
  NcclTransport(const Layout& layout, const TransportOptions& options)
      : layout_(layout),
        options_(options),
        rail_(options.rail_bytes > 0 ? layout.rail_group(layout.place_of(options.rank))
                                     : GroupId{}) {
    LOCKSTEP_CHECK(options.deadline.count() > 0);
    comm::prepare_nccl_environment(options);
    if (options.ordered_sum_bytes > 0) {
      // Never freed, like the communicators: that would wait for a kernel whose peer may be lost.
      terms_ = cuda::allocate_device(options.ordered_sum_bytes, "the terms of sums").release();
    }
    for (const GroupId group : comm::groups_of(layout, options.rank)) {
      const Communicator& communicator =
          communicators_.try_emplace(group, layout.groups[group.value], options).first->second;
      if (!communicator.leads()) continue;
      keys_.push_back(
          {group, communicator.make_id(), group == rail_ ? communicator.make_id() : ""});
    }
  }

  std::string address() override { return wire::encode(keys_); }

  // Every rank joins its groups in ascending order, so none waits for one that is waiting for it.
  void connect(std::span<const std::string> addresses) override {
    LOCKSTEP_CHECK(std::ssize(addresses) == layout_.world_size());
    std::string gin_id;
    for (auto& [group, communicator] : communicators_) {
      const RankId first = layout_.groups[group.value].members.front();
      const auto keys = wire::decode<std::vector<GroupKey>>(addresses[first.value]);
      const auto key = std::ranges::find(keys, group, &GroupKey::group);
      LOCKSTEP_CHECK(key != keys.end());
      communicator.join(key->id);
      if (group == rail_) gin_id = key->gin_id;
    }
    for (const auto& [group, pattern] : options_.point_to_point) {
      communicators_.at(group).connect_pairs(pattern);
    }
    if (rail_.valid()) probe_gin(gin_id);
  }

  Ticket start(const Collective& collective) override {
    if (terms_ != nullptr && (collective.pattern == op::Pattern::kAllReduce ||
                              collective.pattern == op::Pattern::kReduceScatter)) {
      sum_in_order(collective);
      return kEnqueued;
    }
    if (!uses_gin_ || collective.rows_to == nullptr) {
      communicators_.at(collective.group).enqueue(collective);
      return kEnqueued;
    }
    if (!collective.lost_to) gin_.send(collective);
    return in_flight_.insert_or_assign(collective.op, collective).first->first;
  }

  void finish(Ticket ticket) override {
    if (ticket != kEnqueued) gin_.receive(in_flight_.extract(ticket).mapped());
  }

  std::string overlap_obstacle() const override {
    return uses_gin_ || options_.shares_gpu ? ""
                                            : "without GIN, NCCL's kernels take the compute's turn";
  }

  void check() override {
    for (const auto& [group, communicator] : communicators_) communicator.settled("communicating");
    if (uses_gin_) gin_communicator_->settled("communicating");
  }

  std::optional<std::string> overdue_wait() const override {
    const std::optional<int> member = uses_gin_ ? gin_.overdue_member() : std::nullopt;
    if (!member) return {};
    return fmt::format("{}: a kernel waited {:g} s on the GPU for rank {}", comm::describe(rail()),
                       std::chrono::duration<double>(options_.deadline).count(),
                       rail().members[*member].value);
  }

 private:
  const Group& rail() const { return layout_.groups[rail_.value]; }

  // In NCCL's rings, the order of a sum depends on where an element lies in the message. Here each
  // member gets all terms of its share, which moves as many bytes.
  void sum_in_order(const Collective& sum) const {
    const Group& group = layout_.groups[sum.group.value];
    const Communicator& communicator = communicators_.at(sum.group);
    const int me = group.index_of(options_.rank);
    const bool to_all = sum.pattern == op::Pattern::kAllReduce;
    std::vector<int64_t> shares = sum.counts;
    for (int member = 0; to_all && member < group.size(); ++member) {
      shares[member] = split(sum.counts[0], group.size(), member, 8).size();
    }
    const int64_t count = shares[me];
    LOCKSTEP_CHECK(sum.dtype == DType::kBF16 && count % 8 == 0);
    LOCKSTEP_CHECK(count * group.size() * size_of(sum.dtype) <= options_.ordered_sum_bytes);
    communicator.enqueue({op::Pattern::kDispatch, sum.group, sum.dtype, shares, sum.in, terms_,
                          std::vector(group.size(), count), sum.lost_to});
    void* own = static_cast<uint16_t*>(sum.out) + (to_all ? comm::end_to_end(shares)[me].begin : 0);
    comm::add_in_order(terms_, group.size(), count, own, options_.stream);
    if (!to_all) return;
    communicator.enqueue({op::Pattern::kAllGather, sum.group, sum.dtype, shares, own, sum.out});
  }

  // A vote along the rails and then within the nodes reaches every rank of the stage.
  bool true_on_stage(bool own) const {
    const bool on_rail = communicators_.at(rail_).true_on_all(own);
    const GroupId node = layout_.node_group(layout_.place_of(options_.rank));
    return node.valid() ? communicators_.at(node).true_on_all(on_rail) : on_rail;
  }

  void probe_gin(const std::string& id) {
    std::string obstacle =
        comm::gin_is_turned_off() ? "NCCL_GIN_ENABLE is 0" : comm::GinRail::obstacle();
    if (true_on_stage(obstacle.empty())) {
      Communicator& communicator = gin_communicator_.emplace(rail(), options_);
      communicator.join(id, /*lean=*/true);
      const auto await = [&](ncclResult_t result) {
        return communicator.succeeds(result, kGinProbeLimit);
      };
      uses_gin_ =
          true_on_stage(gin_.connect(communicator.handle(), options_, await)) &&
          true_on_stage(gin_.register_buffers(communicator.handle(), rail_buffers(layout_), await));
      obstacle = ncclGetLastError(communicator.handle());
    }
    if (options_.rank.value % layout_.stage_width() != 0) return;
    if (uses_gin_)
      return log::info("between nodes, the GPUs drive the network themselves (NCCL's GIN)");
    log::warning("NCCL's GIN is not available, so decode steps send every token to every node: {}",
                 obstacle.empty() ? "another rank cannot use it" : obstacle);
  }

  const Layout& layout_;
  TransportOptions options_;
  GroupId rail_;  // Invalid unless it has a device-initiated hop.
  std::optional<Communicator> gin_communicator_;
  comm::GinRail gin_;
  bool uses_gin_ = false;
  void* terms_ = nullptr;                   // Only where sums must have a fixed order.
  std::map<Ticket, Collective> in_flight_;  // Over GIN.
  std::map<GroupId, Communicator> communicators_;
  std::vector<GroupKey> keys_;
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(const Layout& layout,
                                               const TransportOptions& options) {
  return std::make_unique<NcclTransport>(layout, options);
}

}  // namespace lockstep
