#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cluster/timeline.h"
#include "control/node_messages.h"
#include "sched/fake_model.h"
#include "worker/slot_table.h"

namespace lockstep::test {

// A request with this seed crashes the rank that samples for it.
inline constexpr uint64_t kPoisonSeed = 666;

// A rank fails to load the checkpoint with this digest.
inline constexpr std::string_view kBadDigest = "bad";

// Everything but the leader: nodes, their connections, and ranks that walk their real Programs. A
// collective blocks every member until all have entered. A device runs behind its host, and on
// CUDA runs on while the host is frozen. Lanes sample with the real SlotTable and a FakeDevice.
class SimulatedCell {
 public:
  // What can be done to a rank when it next computes, or enters a collective.
  enum class Trap : uint8_t { kNone, kSlowOp, kDeviceFault, kLoseMessage, kResizeCall };

  struct Hooks {
    std::function<void(int node, NodeReport)> on_report;
    std::function<void(int node)> on_disconnect;
    // `other` is the sender of a lost message.
    std::function<void(RankId rank, RankId other)> on_trap;
    std::function<void(RankId rank)> on_poison;
    std::function<void(RankId rank)> on_bad_checkpoint;
    // They outlive the cell.
    std::function<std::span<const Program>(const Layout&)> programs_of;
  };

  // `time` outlives it.
  SimulatedCell(Timeline& time, int nodes, Hooks hooks);

  // The leader's end of a node's connection.
  void send(int node, NodeCommand command);
  // Ends the node's connection and its ranks. Unless the leader did it, the leader hears of it.
  void disconnect(int node, bool by_leader);
  void connect(int node);
  bool connected(int node) const { return nodes_[node].connected; }
  // Stops all traffic to and from the node; after a heal, collectives resume `lag` seconds later.
  void cut(int node) { nodes_[node].cut = nodes_[node].data_cut = true; }
  void heal(int node, double lag);

  bool alive(RankId rank) const {
    return rank.value < std::ssize(ranks_) && ranks_[rank.value].alive;
  }
  const RankPosition& position(RankId rank) const { return ranks_[rank.value].position; }
  void crash(RankId rank);
  void stop(RankId rank, bool by_signal);
  void resume(RankId rank);
  // It lasts until it springs, even into the next epoch.
  void set_trap(RankId rank, Trap trap) { trap_ = {rank, trap}; }

  static constexpr int32_t kLeastPages = 10;

  int64_t moves() const { return moves_; }
  const std::string& digest() const { return digest_; }  // Of the latest epoch's weights.

 private:
  struct QueuedStep {
    int64_t step = 0;
    Range ops;    // Of its pass.
    Batch batch;  // Only on a rank that samples.
    LaneDelta delta;
    std::vector<PageId> fresh;  // Newly handed out.
    bool poisoned = false;
  };
  struct Rank {
    bool alive = false;
    bool stopped = false;
    bool device_busy = false;  // An event will advance it.
    bool broken = false;       // It has faulted, and only waits to be ended.
    bool exit_due = false;
    bool tallied = false;
    bool has_peer_memory = true;
    RankPosition position;
    RankPosition reported;
    Phase finished = Phase::kJoin;
    std::optional<Phase> phase;  // The one that it is in.
    std::deque<std::shared_ptr<const RankCommand>> inbox;
    std::deque<QueuedStep> queue;  // Launched, and not yet collected.
    size_t computed = 0;           // Of the queue.
    int32_t next_op = 0;           // In a rehearsal, into the rehearsed ops.
    GroupId inside;
    RankId lost_from;
    std::optional<SlotTable> slots;
    std::optional<FakeDevice> device;
    std::vector<bool> poisoned_slots;
    std::vector<uint32_t> generations;  // By page.
  };
  struct Collectives {
    std::vector<uint32_t> entered;  // By member.
    int64_t entries = 0;
    int64_t ended = 0;
  };
  struct Node {
    bool connected = false;
    bool cut = false;
    bool data_cut = false;
    uint32_t epoch = 0;
    std::array<std::deque<std::function<void()>>, 2> in_transit;  // Down, and up.
    std::array<double, 2> last_arrival{};
  };

  void transmit(int node, size_t direction, std::function<void()> arrive);
  void flush(int node, size_t direction, bool all);
  void report(RankId rank, RankReport report);
  void beat(int node);
  void send_heartbeat(int node);
  RankPosition read(RankId rank);
  std::vector<MessageCounts> messages_of(RankId rank) const;

  void obey(int node, const NodeCommand& command);
  void begin_epoch(const CellSpec& cell);
  void launch(int node, const CellSpec& cell);
  void halt(int node);
  // After `seconds`, unless the rank's epoch has ended by then.
  void later(RankId rank, double seconds, std::function<void()> action);
  void complain_about(RankId rank);

  void run_host(RankId rank);
  void begin_phase(RankId rank, const BeginPhase& begin);
  void load(RankId rank, int pieces, double seconds);
  void end_phase(RankId rank);
  void launch_step(RankId rank, const RunStep& step);
  void report_loads(RankId id, int64_t step);
  void move_experts(RankId id, const ExpertMove& move);
  void collect_step(RankId rank);
  void run_device(RankId rank);
  void rehearse(RankId rank);
  void compute(RankId rank, int32_t until);
  void enter(RankId rank, int32_t op);
  void end_collective(GroupId group);
  bool springs(RankId rank, Trap trap);
  int32_t capacity_of(RankId rank) const { return kLeastPages + (rank.value * 7 + 3) % 11; }
  bool cuda() const { return layout_.device == Device::kCuda; }

  Timeline& time_;
  Hooks hooks_;
  std::vector<Node> nodes_;
  std::pair<RankId, Trap> trap_{};
  // Of the latest epoch.
  uint32_t epoch_ = 0;
  Layout layout_;
  std::string digest_;
  std::span<const Program> programs_;
  std::vector<int> node_of_;
  std::vector<std::vector<GroupId>> groups_of_;
  std::vector<std::vector<int32_t>> rehearsed_;
  ExpertPlacement placement_;  // What the ranks' weights hold.
  int64_t moves_ = 0;
  std::deque<Rank> ranks_;
  std::vector<Collectives> groups_;
};

}  // namespace lockstep::test
