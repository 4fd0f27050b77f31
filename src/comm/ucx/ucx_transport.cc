#include <algorithm>
#include <condition_variable>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "comm/common.h"
#include "comm/transport.h"
#include "comm/ucx/schedule.h"
#include "comm/ucx/tag_endpoint.h"

namespace lockstep::ucx {
namespace {

// A collective between start and finish.
struct Operation {
  GroupId group;
  uint32_t sequence = 0;  // Among the collectives of its group.
  std::vector<float> scratch;
  std::vector<Round> rounds;
  size_t round = 0;               // The one under way.
  std::vector<Message> messages;  // Those of that round that are not done.
  std::optional<RankId> lost_to;  // As in Collective.

  bool done() const { return round == rounds.size(); }

  // The sender is part of the tag because a receive names no endpoint.
  uint64_t tag(RankId sender) const {
    return uint64_t{sequence & 0xffffffU} << 40 | static_cast<uint64_t>(group.value) << 20 |
           static_cast<uint64_t>(sender.value);
  }
};

class UcxTransport final : public Transport {
 public:
  UcxTransport(const Layout& layout, const TransportOptions& options)
      : layout_(layout),
        rank_(options.rank),
        own_node_(layout.ranks_of_node(layout.node_of(rank_))),
        deadline_(options.deadline),
        poll_time_(comm::poll_time(layout, rank_)),
        own_counters_(options.counters == nullptr ? std::make_unique<RankCounters>() : nullptr),
        counters_(options.counters == nullptr ? *own_counters_ : *options.counters),
        endpoint_(options.local_address, counters_),
        address_(endpoint_.address()),
        sequences_(layout.groups.size()) {
    LOCKSTEP_CHECK(deadline_.count() > 0);
  }

  std::string address() override { return address_; }

  void connect(std::span<const std::string> addresses) override {
    LOCKSTEP_CHECK(std::ssize(addresses) == layout_.world_size());
    const std::vector<GroupId> groups = comm::groups_of(layout_, rank_);
    for (const GroupId group : groups) {
      for (const RankId peer : layout_.groups[group.value].members) {
        if (peer == rank_) continue;
        endpoint_.connect(peer, addresses[peer.value], own_node_.contains(peer.value));
      }
    }
    if (groups.empty()) return;
    tender_ = std::jthread([this](const std::stop_token& stop) { tend(stop); });
    // An endpoint connects on its first message, so send one each way between every two members.
    for (const GroupId group : groups) {
      const size_t size = layout_.groups[group.value].members.size();
      std::vector<int32_t> ranks(size);
      finish(start({op::Pattern::kAllGather, group, DType::kI32, std::vector<int64_t>(size, 1),
                    &rank_.value, ranks.data()}));
    }
  }

  Ticket start(const Collective& collective) override {
    if (collective.rows_to != nullptr) return start(used_rows_of(collective));
    const Group& group = layout_.groups.at(collective.group.value);
    LOCKSTEP_CHECK(collective.counts.size() == group.members.size());
    Ticket ticket = 0;
    guarded([&] {
      ticket = next_ticket_++;
      Operation& operation = operations_[ticket];
      operation.group = collective.group;
      operation.lost_to = collective.lost_to;
      operation.sequence = sequences_[collective.group.value]++;
      operation.scratch = std::exchange(spare_scratch_, {});
      operation.rounds = schedule(collective, group.index_of(rank_), operation.scratch);
      in_group(operation, [&] { begin_round(operation); });
    });
    return ticket;
  }

  void finish(Ticket ticket) override {
    guarded([&] {
      Operation& operation = operations_.at(ticket);
      const ActivityScope waiting(counters_, Activity::kAwaitingPeers);
      comm::WaitTimer wait(deadline_);
      Clock::time_point poll_until = Clock::now() + poll_time_;
      while (!operation.done()) {
        if (advance_all()) {
          wait.reset();
          // A long message comes in many pieces, and a late one must not cost a sleep for each.
          poll_until = Clock::now() + poll_time_;
        } else if (wait.exhausted()) {
          in_group(operation, [&] { give_up(operation, wait); });
        } else if (Clock::now() < poll_until) {
          std::this_thread::yield();
        } else {
          endpoint_.sleep();
        }
      }
      if (operation.scratch.size() > spare_scratch_.size()) spare_scratch_.swap(operation.scratch);
      operations_.erase(ticket);
    });
  }

  void check() override {
    guarded([&] { advance_all(); });
  }

 private:
  // This host is the device, so it can read the counts that a GPU would keep to itself.
  Collective used_rows_of(Collective collective) {
    const std::vector<int64_t> ones(collective.counts.size(), 1);
    if (collective.pattern == op::Pattern::kDispatch) {
      finish(start({op::Pattern::kCounts, collective.group, DType::kI32, ones, collective.rows_to,
                    collective.rows_from, ones, collective.lost_to}));
    }
    for (size_t member = 0; member < ones.size(); ++member) {
      collective.counts[member] = collective.rows_to[member] * collective.row_elements;
      collective.arrivals[member] = collective.rows_from[member] * collective.row_elements;
    }
    collective.rows_to = nullptr;
    return collective;
  }

  // Runs `action` with the transport to itself. The first failure stands for all later calls.
  template <class Action>
  void guarded(Action action) {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    try {
      action();
    } catch (const Error&) {
      failure_ = std::current_exception();
      throw;
    }
  }

  template <class Action>
  void in_group(const Operation& operation, Action action) const {
    try {
      action();
    } catch (const Error& error) {
      fail(error.kind(), "{}: {}", comm::describe(layout_.groups[operation.group.value]),
           error.what());
    }
  }

  void begin_round(Operation& operation) {
    const std::vector<RankId>& members = layout_.groups[operation.group.value].members;
    const Round& round = operation.rounds[operation.round];
    for (const Receive& receive : round.receives) {
      const RankId peer = members[receive.member];
      operation.messages.push_back(endpoint_.receive(peer, operation.tag(peer), receive.data));
    }
    for (const Send& send : round.sends) {
      const RankId peer = members[send.member];
      if (is_lost(operation.lost_to, peer)) {
        endpoint_.lose(peer);
      } else {
        operation.messages.push_back(endpoint_.send(peer, operation.tag(rank_), send.data));
        if (!own_node_.contains(peer.value)) counters_.network_bytes += std::ssize(send.data);
      }
    }
  }

  // Returns whether anything moved. Peers may finish their collectives in another order, so a wait
  // for one advances them all.
  bool advance_all() {
    bool moved = endpoint_.progress();
    for (auto& entry : operations_) {
      in_group(entry.second, [&] { moved |= advance(entry.second); });
    }
    return moved;
  }

  bool advance(Operation& operation) {
    const size_t first_round = operation.round;
    while (!operation.done()) {
      for (Message& message : operation.messages) endpoint_.update(message);
      std::erase_if(operation.messages, std::mem_fn(&Message::done));
      if (!operation.messages.empty()) break;
      for (const Sum& sum : operation.rounds[operation.round].sums) sum.run();
      ++operation.round;
      if (!operation.done()) begin_round(operation);
    }
    return operation.round != first_round;
  }

  [[noreturn]] void give_up(const Operation& operation, const comm::WaitTimer& wait) const {
    const Message& message = operation.messages.front();
    fail(ErrorKind::kPeer, "rank {} waited {:g} s, with no progress, for rank {} to {} {} bytes",
         rank_.value, wait.deadline_seconds(), message.peer.value,
         message.incoming ? "send" : "take", message.bytes);
  }

  // While the rank waits elsewhere, messages that have come must not count as missing.
  bool advance_in_background() {
    try {
      return advance_all();
    } catch (const Error&) {
      failure_ = std::current_exception();
      return false;
    }
  }

  // UCX calls a send done once it has a copy, and may hold on to the tail of it while a socket is
  // full. If this rank then computes, or idles, only this thread gets those bytes to the peer that
  // waits for them. It polls, slowly, so as to cost the collectives themselves nothing.
  void tend(const std::stop_token& stop) {
    constexpr Milliseconds kBusyPause{5};
    constexpr Milliseconds kIdlePause{250};
    std::mutex own_mutex;
    std::unique_lock own_lock(own_mutex);
    std::condition_variable_any stopping;
    Milliseconds pause = kBusyPause;
    Ticket seen = 0;
    while (!stopping.wait_for(own_lock, stop, pause, [&] { return stop.stop_requested(); })) {
      const std::unique_lock lock(mutex_, std::try_to_lock);
      if (lock && failure_) return;
      const bool busy = !lock || advance_in_background() || seen != next_ticket_;
      if (lock) seen = next_ticket_;
      pause = busy ? kBusyPause : std::min(2 * pause, kIdlePause);
    }
  }

  const Layout& layout_;
  RankId rank_;
  Range own_node_;  // Its ranks.
  Milliseconds deadline_;
  Milliseconds poll_time_;
  std::unique_ptr<RankCounters> own_counters_;
  RankCounters& counters_;

  std::mutex mutex_;  // Guards all below.
  TagEndpoint endpoint_;
  std::string address_;
  std::vector<uint32_t> sequences_;  // By GroupId.
  Ticket next_ticket_ = 0;
  std::map<Ticket, Operation> operations_;
  std::vector<float> spare_scratch_;
  std::exception_ptr failure_;

  std::jthread tender_;  // Last, so that it stops first.
};

}  // namespace
}  // namespace lockstep::ucx

std::unique_ptr<lockstep::Transport> lockstep::make_ucx_transport(const Layout& layout,
                                                                  const TransportOptions& options) {
  return std::make_unique<ucx::UcxTransport>(layout, options);
}
