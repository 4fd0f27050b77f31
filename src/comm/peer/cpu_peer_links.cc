// The device-initiated exchange between CPU ranks, with the inbox and the phases of the GPU's
// (cuda/exchange.cu). A rank writes its rows into their slots and then signals every member, even
// one that gets no row. So none can get a phase ahead, and one inbox serves every layer.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <deque>
#include <filesystem>
#include <thread>
#include <utility>

#include <functional>
#include "base/error.h"
#include "base/shared_memory.h"
#include "base/wire.h"
#include "comm/common.h"
#include "comm/peer/peer_links.h"
#include "program/inbox.h"

namespace lockstep::comm {
namespace {

struct InboxAddress {
  int32_t pid = 0;
  int32_t fd = 0;

  LOCKSTEP_WIRE_FIELDS(pid, fd)
};

class CpuPeerLinks final : public PeerLinks {
 public:
  CpuPeerLinks(const Layout& layout, const Program& program, const TransportOptions& options)
      : program_(program),
        inbox_(exchange_inbox(layout, program)),
        group_(layout.groups.at(inbox_.group.value)),
        self_(group_.index_of(options.rank)),
        deadline_(options.deadline),
        poll_time_(poll_time(layout, options.rank)),
        counters_(*options.counters),
        own_(SharedMemory::create(std::max<int64_t>(inbox_.words(), 1) * kWordBytes)) {
    for (const Op& op : program.ops) {
      const auto* combine = std::get_if<op::Combine>(&op.body);
      if (combine != nullptr) hidden_ = program[combine->in].cols;
    }
  }

  std::string address() override {
    // /proc may be that of another pid namespace, in which getpid() would name another process.
    return wire::encode(
        InboxAddress{std::stoi(std::filesystem::read_symlink("/proc/self")), own_.fd()});
  }

  std::string map_inboxes(std::span<const std::string> addresses) override {
    for (const RankId peer : group_.members) {
      const auto [pid, fd] = wire::decode<InboxAddress>(addresses[peer.value]);
      UniqueFd memory(open(fmt::format("/proc/{}/fd/{}", pid, fd).c_str(), O_RDWR | O_CLOEXEC));
      if (!memory.valid()) {
        return fmt::format("rank {} cannot map the memory of rank {} ({})", program_.rank.value,
                           peer.value, std::strerror(errno));
      }
      inboxes_.emplace_back(std::move(memory));
    }
    return {};
  }

  void all_reduce(int32_t /*op*/, const Collective& /*collective*/) override {
    fail(ErrorKind::kSystem, "CPU ranks run no all-reduce through peer memory");
  }

  void send(int32_t /*op*/, const ExchangeBuffers& rows) override {
    for (int member = 0; member < inbox_.members; ++member) {
      for (int row = 0; row < rows.shares[self_]; ++row) {
        const int64_t slot = inbox_.slot(self_, row);
        auto* choices = at<int32_t>(member, slot + inbox_.row_words);
        std::memcpy(choices, choices_of(rows.experts, row).data(), choice_bytes());
        std::memcpy(choices + inbox_.top_k, choices_of(rows.weights, row).data(), choice_bytes());
        if (!chooses(rows.experts, row, member)) continue;
        std::copy_n(static_cast<const float*>(rows.in) + row * hidden_, hidden_,
                    at<float>(member, slot));
      }
      signal(kDispatchPhase, member, rows.lost_to);
    }
  }

  void receive(int32_t op, const ExchangeBuffers& rows) override {
    await_signals(kDispatchPhase, op);
    for_each_stage_row(rows, [&](int member, int row, int64_t place) {
      const int64_t slot = inbox_.slot(member, row);
      const auto* choices = at<int32_t>(self_, slot + inbox_.row_words);
      const int64_t first = place * inbox_.top_k;
      std::memcpy(static_cast<int32_t*>(rows.received_experts) + first, choices, choice_bytes());
      std::memcpy(static_cast<float*>(rows.received_weights) + first, choices + inbox_.top_k,
                  choice_bytes());
      if (!chooses(choices, 0, self_)) return;
      std::copy_n(at<float>(self_, slot), hidden_,
                  static_cast<float*>(rows.received) + place * hidden_);
    });
  }

  void combine(int32_t op, const ExchangeBuffers& rows) override {
    for_each_stage_row(rows, [&](int member, int row, int64_t place) {
      if (!chooses(rows.received_experts, place, self_)) return;
      std::copy_n(static_cast<const float*>(rows.results) + place * hidden_, hidden_,
                  at<float>(member, inbox_.returned(self_, row)));
    });
    for (int member = 0; member < inbox_.members; ++member) {
      signal(kCombinePhase, member, rows.lost_to);
    }
    await_signals(kCombinePhase, op);
    for (int row = 0; row < rows.shares[self_]; ++row) {
      float* out = static_cast<float*>(rows.out) + row * hidden_;
      std::array<bool, kMostPeers> added{};
      for (const int32_t expert : choices_of(rows.experts, row)) {
        const int member = holder_of(expert);
        if (member < 0 || std::exchange(added.at(member), true)) continue;
        const float* returned = at<float>(self_, inbox_.returned(member, row));
        std::transform(out, out + hidden_, returned, out, std::plus());
      }
    }
  }

 private:
  enum Phase { kDispatchPhase, kCombinePhase };

  template <class T>
  T* at(int member, int64_t word) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(inboxes_[member].data()) +
                                word * kWordBytes);
  }

  size_t choice_bytes() const { return inbox_.top_k * sizeof(int32_t); }

  std::span<const int32_t> choices_of(const void* matrix, int64_t row) const {
    return {static_cast<const int32_t*>(matrix) + row * inbox_.top_k,
            static_cast<size_t>(inbox_.top_k)};
  }

  // -1 for an expert of another node.
  int holder_of(int32_t expert) const {
    const int32_t index = expert - inbox_.first_expert;
    if (index < 0 || index >= inbox_.experts) return -1;
    return static_cast<int>(part_with(inbox_.experts, inbox_.members, index));
  }

  bool chooses(const void* experts, int64_t row, int member) const {
    return std::ranges::any_of(choices_of(experts, row),
                               [&](int32_t expert) { return holder_of(expert) == member; });
  }

  // Calls visit(member, its row, that row's place among the stage's).
  template <class Visit>
  void for_each_stage_row(const ExchangeBuffers& rows, Visit visit) const {
    int64_t place = 0;
    for (int member = 0; member < inbox_.members; ++member) {
      for (int row = 0; row < rows.shares[member]; ++row) visit(member, row, place++);
    }
  }

  RankCounters::Messages& messages_of(int member) const {
    return counters_.peers.at(group_.members[member].value);
  }

  // A signal is a count of the sender's phases, on which the receiver can sleep.
  void signal(Phase phase, int member, std::optional<RankId> lost_to) {
    if (member == self_) return;
    ++messages_of(member).sent;
    ++messages_of(member).taken;
    ++counters_.transfers;
    if (is_lost(lost_to, group_.members[member])) return;
    auto* word = at<uint32_t>(member, phase * kMostPeers + self_);
    std::atomic_ref(*word).fetch_add(1, std::memory_order_release);
    syscall(SYS_futex, word, FUTEX_WAKE, 1);
  }

  void await_signals(Phase phase, int32_t op) {
    const ActivityScope waiting(counters_, Activity::kAwaitingPeers);
    const uint32_t before = rounds_.at(phase)++;
    const auto word_of = [&](int member) {
      return at<uint32_t>(self_, phase * kMostPeers + member);
    };
    std::vector<int> missing;
    for (int member = 0; member < inbox_.members; ++member) {
      if (member != self_) ++messages_of(missing.emplace_back(member)).expected;
    }
    ++counters_.transfers;  // The supervisor reads the counts again only after a move.
    for (WaitTimer wait(deadline_);;) {
      std::erase_if(missing, [&](int member) {
        if (std::atomic_ref(*word_of(member)).load(std::memory_order_acquire) == before)
          return false;
        ++messages_of(member).received;
        ++counters_.transfers;
        return true;
      });
      if (missing.empty()) return;
      if (wait.exhausted()) {
        fail(ErrorKind::kPeer, "{}: {} waited {:g} s for rank {}", describe(group_),
             program_.ops[op].name, wait.deadline_seconds(), group_.members[missing[0]].value);
      }
      if (wait.waited() < poll_time_) {
        std::this_thread::yield();
        continue;
      }
      ++counters_.heartbeat;
      const timespec nap{0, std::chrono::nanoseconds(WaitTimer::kLongestSleep).count()};
      syscall(SYS_futex, word_of(missing[0]), FUTEX_WAIT, before, &nap);
    }
  }

  const Program& program_;
  ExchangeInbox inbox_;
  const Group& group_;
  int self_;
  int64_t hidden_ = 0;
  Milliseconds deadline_;
  Milliseconds poll_time_;
  RankCounters& counters_;
  SharedMemory own_;
  std::deque<SharedMemory> inboxes_;  // By member.
  std::array<uint32_t, 2> rounds_{};  // By phase.
};

}  // namespace
}  // namespace lockstep::comm

std::unique_ptr<lockstep::PeerLinks> lockstep::make_cpu_peer_links(
    const Layout& layout, const Program& program, const TransportOptions& options) {
  return std::make_unique<comm::CpuPeerLinks>(layout, program, options);
}
