#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <map>
#include <string_view>
#include <thread>

#include "base/error.h"
#include "base/wire.h"
#include "comm/common.h"
#include "comm/nccl_settings.h"
#include "comm/transport.h"

namespace lockstep {
namespace {

ncclDataType_t summable(DType dtype) {
  LOCKSTEP_CHECK(dtype == DType::kF32 || dtype == DType::kBF16);
  return dtype == DType::kF32 ? ncclFloat32 : ncclBfloat16;
}

// One group's nonblocking communicator. It is never destroyed or aborted: both can block for as
// long as a peer is lost or a captured graph lives, whereas the exit of the process cannot.
class Communicator {
 public:
  Communicator(const Group& group, const TransportOptions& options)
      : group_(group),
        me_(group.index_of(options.rank)),
        deadline_(options.deadline),
        stream_(static_cast<cudaStream_t>(options.stream)) {}

  bool leads() const { return me_ == 0; }

  std::string make_id() const {
    ncclUniqueId id;
    require(ncclGetUniqueId(&id), "making an id");
    return {id.internal, sizeof(id.internal)};
  }

  void join(const std::string& id_bytes) {
    ncclUniqueId id;
    LOCKSTEP_CHECK(id_bytes.size() == sizeof(id.internal));
    std::memcpy(id.internal, id_bytes.data(), sizeof(id.internal));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    require(ncclCommInitRankConfig(&handle_, group_.size(), id, me_, &config), "joining");
    wait_until("joining", [&] { return settled("joining"); });
  }

  // Sends and receives connect on first use, whatever NCCL_RUNTIME_CONNECT says, and each pair then
  // keeps its buffers. That should happen neither inside a capture nor under a request.
  void connect_pairs(op::Pattern pattern) const {
    constexpr std::string_view kAction = "exchanging a first message";
    const size_t bytes = 2 * sizeof(int32_t) * group_.size();
    int32_t* memory = nullptr;
    require(cudaMalloc(&memory, bytes), kAction);
    require(cudaMemsetAsync(memory, 0, bytes, stream_), kAction);
    const std::vector<int64_t> ones(group_.size(), 1);
    enqueue({pattern, {}, DType::kI32, ones, memory, memory + group_.size(), ones});
    wait_until(kAction, [&] {
      const cudaError_t status = cudaStreamQuery(stream_);
      if (status != cudaErrorNotReady) require(status, kAction);
      return settled(kAction) && status == cudaSuccess;
    });
    // Not on failure: cudaFree waits for the device, where a kernel may be stuck.
    require(cudaFree(memory), kAction);
  }

  void enqueue(const Collective& collective) const {
    LOCKSTEP_CHECK(handle_ != nullptr && std::ssize(collective.counts) == group_.size());
    const auto empty = [](int64_t count) { return count == 0; };
    if (std::ranges::all_of(collective.counts, empty) &&
        std::ranges::all_of(collective.arrivals, empty))
      return;
    // NCCL's own collectives have no one message to lose, so the rank's whole part is lost.
    if (collective.lost_to && !op::is_all_to_all(collective.pattern)) return;
    if (collective.pattern == op::Pattern::kGather && leads()) copy_own_piece(collective);
    require(ncclGroupStart(), kEnqueueing);
    const ncclResult_t issued = issue(collective);
    const ncclResult_t ended = ncclGroupEnd();
    require(issued, kEnqueueing);
    require(ended, kEnqueueing);
    // Until then NCCL's kernel is not on the stream, and a later one could overtake it.
    wait_until(kEnqueueing, [&] { return settled(kEnqueueing); });
  }

  // Whether the last call has taken effect. Throws if the communicator has failed.
  bool settled(std::string_view action) const {
    if (handle_ == nullptr) return true;
    ncclResult_t state = ncclSuccess;
    require(ncclCommGetAsyncError(handle_, &state), action);
    require(state, action);
    return state == ncclSuccess;
  }

 private:
  static constexpr std::string_view kEnqueueing = "enqueueing a collective";

  ncclResult_t issue(const Collective& c) const {
    const int64_t count = c.counts[me_];
    const int64_t bytes = count * size_of(c.dtype);
    const bool even = std::ranges::count(c.counts, count) == group_.size();
    switch (c.pattern) {
      case op::Pattern::kAllReduce:
        return ncclAllReduce(c.in, c.out, count, summable(c.dtype), ncclSum, handle_, stream_);
      case op::Pattern::kBroadcast:
        return ncclBroadcast(c.out, c.out, bytes, ncclInt8, 0, handle_, stream_);
      case op::Pattern::kTransfer:
        return leads() ? ncclSend(c.out, bytes, ncclInt8, 1, handle_, stream_)
                       : ncclRecv(c.out, bytes, ncclInt8, 0, handle_, stream_);
      case op::Pattern::kAllGather:
        if (even) return ncclAllGather(c.in, c.out, bytes, ncclInt8, handle_, stream_);
        break;
      case op::Pattern::kReduceScatter:
        if (!even) break;
        return ncclReduceScatter(c.in, c.out, count, summable(c.dtype), ncclSum, handle_, stream_);
      case op::Pattern::kGather:
        break;
      case op::Pattern::kCounts:
      case op::Pattern::kDispatch:
      case op::Pattern::kReturn:
        return issue_all_to_all(c);
    }
    const std::vector<Range> pieces = comm::end_to_end(c.counts);
    for (int owner = 0; owner < group_.size(); ++owner) {
      const ncclResult_t result =
          pieces[owner].empty() ? ncclSuccess : issue_piece(c, owner, pieces[owner]);
      if (result != ncclSuccess && result != ncclInProgress) return result;
    }
    return ncclSuccess;
  }

  ncclResult_t issue_all_to_all(const Collective& c) const {
    const int64_t width = size_of(c.dtype);
    const auto* in = static_cast<const std::byte*>(c.in);
    auto* out = static_cast<std::byte*>(c.out);
    for (int member = 0; member < group_.size(); ++member) {
      const int64_t given = c.counts[member] * width;
      const int64_t taken = c.arrivals[member] * width;
      const bool sends =
          given > 0 && (member == me_ || !is_lost(c.lost_to, group_.members[member]));
      for (const ncclResult_t result :
           {sends ? ncclSend(in, given, ncclInt8, member, handle_, stream_) : ncclSuccess,
            taken > 0 ? ncclRecv(out, taken, ncclInt8, member, handle_, stream_) : ncclSuccess}) {
        if (result != ncclSuccess && result != ncclInProgress) return result;
      }
      in += given;
      out += taken;
    }
    return ncclSuccess;
  }

  // NCCL's own gathers and scatters need pieces of one size.
  ncclResult_t issue_piece(const Collective& c, int owner, Range piece) const {
    const int64_t offset = piece.begin * size_of(c.dtype);
    const int64_t bytes = piece.size() * size_of(c.dtype);
    if (c.pattern == op::Pattern::kReduceScatter) {
      return ncclReduce(static_cast<const std::byte*>(c.in) + offset,
                        owner == me_ ? c.out : nullptr, piece.size(), summable(c.dtype), ncclSum,
                        owner, handle_, stream_);
    }
    if (c.pattern == op::Pattern::kGather && !leads()) {
      return owner == me_ ? ncclSend(c.in, bytes, ncclInt8, 0, handle_, stream_) : ncclSuccess;
    }
    std::byte* place = static_cast<std::byte*>(c.out) + offset;
    if (c.pattern == op::Pattern::kGather) {
      return owner == me_ ? ncclSuccess : ncclRecv(place, bytes, ncclInt8, owner, handle_, stream_);
    }
    return ncclBroadcast(owner == me_ ? c.in : place, place, bytes, ncclInt8, owner, handle_,
                         stream_);
  }

  void copy_own_piece(const Collective& c) const {
    if (c.in == c.out || c.counts[0] == 0) return;
    require(cudaMemcpyAsync(c.out, c.in, c.counts[0] * size_of(c.dtype), cudaMemcpyDeviceToDevice,
                            stream_),
            kEnqueueing);
  }

  void wait_until(std::string_view action, const std::function<bool()>& done) const {
    // An enqueue takes microseconds and lies on a step's path; joining takes seconds.
    constexpr Milliseconds kEager{2};
    comm::WaitTimer wait(deadline_);
    while (!done()) {
      if (wait.exhausted()) {
        fail(ErrorKind::kPeer, "{}: NCCL was still {} after {:g} s{}", comm::describe(group_),
             action, wait.deadline_seconds(), last_message());
      }
      if (wait.waited() < kEager) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    }
  }

  void require(ncclResult_t result, std::string_view action) const {
    if (result == ncclSuccess || result == ncclInProgress) return;
    // A broken connection comes as either of these two.
    const bool lost = result == ncclRemoteError || result == ncclSystemError;
    fail(lost ? ErrorKind::kPeer : ErrorKind::kSystem, "{}: NCCL failed while {}: {}{}",
         comm::describe(group_), action, ncclGetErrorString(result), last_message());
  }

  void require(cudaError_t status, std::string_view action) const {
    if (status == cudaSuccess) return;
    fail(ErrorKind::kSystem, "{}: CUDA failed while {}: {}", comm::describe(group_), action,
         cudaGetErrorString(status));
  }

  std::string last_message() const {
    const std::string_view text = ncclGetLastError(handle_);
    return text.empty() ? "" : fmt::format(" (NCCL's last message, which may be older: {})", text);
  }

  const Group& group_;
  int me_;
  Milliseconds deadline_;
  cudaStream_t stream_;
  ncclComm_t handle_ = nullptr;
};

// An address is a list of these, one for each group whose first member the rank is.
struct GroupKey {
  GroupId group;
  std::string id;

  LOCKSTEP_WIRE_FIELDS(group, id)
};

// Everything goes on the backend's stream, which orders the communicators among themselves and
// against compute. So there is nothing to do for finish().
class NcclTransport final : public Transport {
 public:
  NcclTransport(const Layout& layout, const TransportOptions& options)
      : layout_(layout), point_to_point_(options.point_to_point) {
    LOCKSTEP_CHECK(options.deadline.count() > 0);
    comm::prepare_nccl_environment(options);
    for (const GroupId group : comm::groups_of(layout, options.rank)) {
      const Communicator& communicator =
          communicators_.try_emplace(group, layout.groups[group.value], options).first->second;
      if (communicator.leads()) keys_.push_back({group, communicator.make_id()});
    }
  }

  std::string address() override { return wire::encode(keys_); }

  // Every rank joins its groups in ascending order, so none waits for one that is waiting for it.
  void connect(std::span<const std::string> addresses) override {
    LOCKSTEP_CHECK(std::ssize(addresses) == layout_.world_size());
    for (auto& [group, communicator] : communicators_) {
      const RankId first = layout_.groups[group.value].members.front();
      const auto keys = wire::decode<std::vector<GroupKey>>(addresses[first.value]);
      const auto key = std::ranges::find(keys, group, &GroupKey::group);
      LOCKSTEP_CHECK(key != keys.end());
      communicator.join(key->id);
    }
    for (const auto& [group, pattern] : point_to_point_) {
      communicators_.at(group).connect_pairs(pattern);
    }
  }

  Ticket start(const Collective& collective) override {
    communicators_.at(collective.group).enqueue(collective);
    return 0;
  }

  void finish(Ticket) override {}

  void check() override {
    for (const auto& [group, communicator] : communicators_) communicator.settled("communicating");
  }

 private:
  const Layout& layout_;
  std::set<std::pair<GroupId, op::Pattern>> point_to_point_;
  std::map<GroupId, Communicator> communicators_;
  std::vector<GroupKey> keys_;
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(const Layout& layout,
                                               const TransportOptions& options) {
  return std::make_unique<NcclTransport>(layout, options);
}

}  // namespace lockstep
