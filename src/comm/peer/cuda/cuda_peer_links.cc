#include <algorithm>
#include <map>
#include <new>
#include <thread>

#include "backend/cuda/context.h"
#include "backend/cuda/handles.h"
#include "base/error.h"
#include "comm/common.h"
#include "comm/nccl_settings.h"
#include "comm/peer/cuda/kernels.h"
#include "comm/peer/wait_watch.h"

namespace lockstep {
namespace comm {
namespace {

constexpr const char* kFailure = "cannot set up peer memory";
// A smaller allocation may share its pages, and so its handle, with others.
constexpr int64_t kAllocationUnit = 2 << 20;
constexpr Milliseconds kTimeToTrap{10'000};

int attribute(cudaDeviceAttr which) {
  int device = 0;
  int value = 0;
  cuda::check(cudaGetDevice(&device), kFailure);
  cuda::check(cudaDeviceGetAttribute(&value, which, device), kFailure);
  return value;
}

// What all of a rank's channels have in common.
PeerGroup blank_channel(const Layout& layout, const TransportOptions& options, Progress& progress) {
  void* mapped = nullptr;
  cuda::check(cudaHostGetDevicePointer(&mapped, &progress, 0), kFailure);
  const int processors = attribute(cudaDevAttrMultiProcessorCount);
  // Ranks that wait on a shared GPU leave half of it to those that they wait for.
  const int share = std::max(1, processors / 2 / layout.world_size());
  return {.stamp = reinterpret_cast<int32_t*>(&static_cast<Progress*>(mapped)->op),
          .deadline_nanoseconds =
              static_cast<uint64_t>(std::chrono::nanoseconds(options.deadline).count()),
          .stream = static_cast<cudaStream_t>(options.stream),
          .most_blocks = options.shares_gpu ? share : processors,
          .starts_early = attribute(cudaDevAttrComputeCapabilityMajor) >= cuda::kHopper,
          .lets_next_start = !options.shares_gpu || attribute(cudaDevAttrMpsEnabled) == 0};
}

// One group's part of the inboxes.
struct Link {
  const Group* group = nullptr;  // Null if the link is not in use.
  int64_t first_word = 0;
  PeerGroup channel;

  PeerGroup for_op(int32_t op, std::optional<RankId> lost_to) const {
    PeerGroup own = channel;
    own.op = op;
    for (int member = 0; member < own.members; ++member) {
      if (member != own.self && is_lost(lost_to, group->members[member])) own.muted |= 1U << member;
    }
    return own;
  }
};

class CudaPeerLinks final : public PeerLinks {
 public:
  CudaPeerLinks(const Layout& layout, const Program& program, const TransportOptions& options,
                Progress& progress)
      : rank_(options.rank),
        deadline_(options.deadline),
        stream_(static_cast<cudaStream_t>(options.stream)),
        exchange_inbox_(exchange_inbox(layout, program)),
        watch_(program, progress, *options.counters) {
    const PeerGroup blank = blank_channel(layout, options, progress);
    allocate(inbox_bytes(layout, program));
    const Place place = layout.place_of(rank_);
    const int64_t sums = sum_words(layout.peer_paths);
    if (sums > 0) sums_ = make_link(layout.groups.at(layout.lane_group(place).value), 0, blank);
    if (exchange_inbox_.members > 0) {
      exchange_ = make_link(layout.groups.at(exchange_inbox_.group.value), sums, blank);
    }
  }

  // It sees the trap through, since a thread that sleeps in the driver may not be woken by one.
  ~CudaPeerLinks() override {
    for (const Link* link : {&sums_, &exchange_}) {
      if (link->group != nullptr) link->channel.board->released = 1;
    }
    WaitTimer wait(kTimeToTrap);
    while (cudaStreamQuery(stream_) == cudaErrorNotReady && !wait.exhausted()) {
      std::this_thread::sleep_for(Milliseconds(1));
    }
  }

  std::string address() override {
    cudaIpcMemHandle_t handle{};
    const cudaError_t status = cudaIpcGetMemHandle(&handle, inboxes_.at(rank_));
    if (status != cudaSuccess) refuse("cannot export its memory", status);
    // Whoever sets it has found that these GPUs cannot be trusted to reach each other.
    if (const std::string setting = comm::setting_against_peer_access(); !setting.empty()) {
      obstacle_ = fmt::format("rank {} has {}", rank_.value, setting);
    }
    return obstacle_.empty() ? std::string(handle.reserved, sizeof(handle.reserved)) : "";
  }

  std::string map_inboxes(std::span<const std::string> addresses) override {
    for (Link* link : {&sums_, &exchange_}) {
      for (int member = 0; member < link->channel.members && obstacle_.empty(); ++member) {
        const RankId peer = link->group->members[member];
        if (addresses[peer.value].empty()) return {};  // That rank gives the reason.
        if (uint4* inbox = inbox_of(peer, addresses[peer.value])) {
          link->channel.inboxes[member] = inbox + link->first_word;
        }
      }
    }
    return obstacle_;
  }

  void all_reduce(int32_t op, const Collective& collective) override {
    const int64_t words = collective.counts[0] * size_of(collective.dtype) / kWordBytes;
    if (words == 0) return;
    launch_all_reduce(sums_.for_op(op, collective.lost_to), collective.out, static_cast<int>(words),
                      clock_);
  }

  void send(int32_t op, const ExchangeBuffers& rows) override { run(launch_send, op, rows); }
  void receive(int32_t op, const ExchangeBuffers& rows) override { run(launch_receive, op, rows); }
  void combine(int32_t op, const ExchangeBuffers& rows) override { run(launch_combine, op, rows); }

  void show_waits() override { watch_.show(); }
  std::optional<std::string> overdue_wait() const override { return watch_.overdue(deadline_); }

 private:
  // The clock lies after the inbox.
  void allocate(int64_t bytes) {
    std::byte* memory = cuda::allocate_device(round_up(bytes + kWordBytes, kAllocationUnit),
                                              "the inbox in peer memory")
                            .release();
    inboxes_[rank_] = reinterpret_cast<uint4*>(memory);
    clock_ = reinterpret_cast<uint32_t*>(memory + bytes);
    cuda::check(cudaMemsetAsync(memory, 0xff, bytes, stream_), kFailure);
    cuda::check(cudaMemsetAsync(clock_, 0, sizeof(*clock_), stream_), kFailure);
    cuda::check(cudaStreamSynchronize(stream_), kFailure);
  }

  Link make_link(const Group& group, int64_t first_word, PeerGroup channel) {
    LOCKSTEP_CHECK(group.size() <= kMostPeers);
    channel.members = group.size();
    channel.self = group.index_of(rank_);
    // It is never freed, since a kernel may read it after this object has gone.
    channel.board = new (cuda::allocate_pinned(sizeof(WaitBoard)).release()) WaitBoard{};
    watch_.add(group, *channel.board);
    return {&group, first_word, channel};
  }

  // Null if it cannot be mapped.
  uint4* inbox_of(RankId peer, const std::string& address) {
    if (const auto known = inboxes_.find(peer); known != inboxes_.end()) return known->second;
    cudaIpcMemHandle_t handle{};
    address.copy(handle.reserved, sizeof(handle.reserved));
    void* memory = nullptr;
    const cudaError_t status =
        cudaIpcOpenMemHandle(&memory, handle, cudaIpcMemLazyEnablePeerAccess);
    if (status == cudaSuccess) return inboxes_[peer] = static_cast<uint4*>(memory);
    refuse(fmt::format("cannot map the memory of rank {}", peer.value), status);
    return nullptr;
  }

  void refuse(std::string_view what, cudaError_t status) {
    cudaGetLastError();
    obstacle_ = fmt::format("rank {} {} ({})", rank_.value, what, cudaGetErrorString(status));
  }

  void run(void (*launch)(const ExchangeLaunch&), int32_t op, const ExchangeBuffers& rows) const {
    LOCKSTEP_CHECK(std::ssize(rows.shares) == exchange_inbox_.members &&
                   std::ranges::max(rows.shares) <= exchange_inbox_.rows);
    launch({exchange_.for_op(op, rows.lost_to), exchange_inbox_, rows});
  }

  RankId rank_;
  Milliseconds deadline_;
  cudaStream_t stream_;
  ExchangeInbox exchange_inbox_;
  WaitWatch watch_;

  std::map<RankId, uint4*> inboxes_;
  uint32_t* clock_ = nullptr;
  Link sums_;
  Link exchange_;
  std::string obstacle_;
};

}  // namespace
}  // namespace comm

std::unique_ptr<PeerLinks> make_cuda_peer_links(const Layout& layout, const Program& program,
                                                const TransportOptions& options,
                                                Progress& progress) {
  return std::make_unique<comm::CudaPeerLinks>(layout, program, options, progress);
}

}  // namespace lockstep
