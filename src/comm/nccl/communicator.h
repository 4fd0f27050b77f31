#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <string_view>
#include <thread>

#include "base/error.h"
#include "comm/common.h"
#include "comm/transport.h"

namespace lockstep::comm {

inline ncclDataType_t summable(DType dtype) {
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

  // One that is `lean` has a single channel, and so takes little memory.
  void join(const std::string& id_bytes, bool lean = false) {
    ncclUniqueId id;
    LOCKSTEP_CHECK(id_bytes.size() == sizeof(id.internal));
    std::memcpy(id.internal, id_bytes.data(), sizeof(id.internal));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (lean) config.minCTAs = config.maxCTAs = 1;
    require(ncclCommInitRankConfig(&handle_, group_.size(), id, me_, &config), "joining");
    wait_until("joining", [&] { return settled("joining"); });
  }

  // Sends and receives connect on first use, whatever NCCL_RUNTIME_CONNECT says, and each pair then
  // keeps its buffers. That should happen neither inside a capture nor under a request.
  void connect_pairs(op::Pattern pattern) const {
    const std::vector<int64_t> ones(group_.size(), 1);
    run_now({pattern, {}, DType::kI32, ones, nullptr, nullptr, ones}, 0,
            "exchanging a first message");
  }

  bool true_on_all(bool own) const {
    const std::vector<int64_t> ones(group_.size(), 1);
    const std::vector<int32_t> votes =
        run_now({op::Pattern::kAllGather, {}, DType::kI32, ones}, own ? 1 : 0, "taking a vote");
    return std::ranges::count(votes, 1) == group_.size();
  }

  // For a call that may fail, or that some member may never complete.
  bool succeeds(ncclResult_t result, Milliseconds limit) const {
    for (WaitTimer wait(limit); !wait.exhausted(); std::this_thread::sleep_for(Milliseconds(1))) {
      if (result != ncclSuccess && result != ncclInProgress) return false;
      if (ncclCommGetAsyncError(handle_, &result) != ncclSuccess) return false;
      if (result == ncclSuccess) return true;
    }
    return false;
  }

  ncclComm_t handle() const { return handle_; }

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

  // Sends `value` wherever the collective sends an element, and returns what has come.
  std::vector<int32_t> run_now(Collective collective, int32_t value,
                               std::string_view action) const {
    std::vector<int32_t> values(group_.size(), value);
    const size_t bytes = sizeof(int32_t) * values.size();
    int32_t* memory = nullptr;
    require(cudaMalloc(&memory, 2 * bytes), action);
    require(cudaMemcpyAsync(memory, values.data(), bytes, cudaMemcpyHostToDevice, stream_), action);
    collective.in = memory;
    collective.out = memory + values.size();
    enqueue(collective);
    wait_until(action, [&] {
      const cudaError_t status = cudaStreamQuery(stream_);
      if (status != cudaErrorNotReady) require(status, action);
      return settled(action) && status == cudaSuccess;
    });
    require(cudaMemcpy(values.data(), collective.out, bytes, cudaMemcpyDeviceToHost), action);
    // Not on failure: cudaFree waits for the device, where a kernel may be stuck.
    require(cudaFree(memory), action);
    return values;
  }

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
      case op::Pattern::kMove:
        return issue_all_to_all(c);
    }
    const std::vector<Range> pieces = end_to_end(c.counts);
    for (int owner = 0; owner < group_.size(); ++owner) {
      const ncclResult_t result =
          pieces[owner].empty() ? ncclSuccess : issue_piece(c, owner, pieces[owner]);
      if (result != ncclSuccess && result != ncclInProgress) return result;
    }
    return ncclSuccess;
  }

  ncclResult_t issue_all_to_all(const Collective& c) const {
    const int64_t width = size_of(c.dtype);
    const std::vector<Range> given = in_rooms(c.counts, c.in_rooms);
    const std::vector<Range> taken = in_rooms(c.arrivals, c.out_rooms);
    const bool with_counts = c.pattern == op::Pattern::kDispatch && c.rows_to != nullptr;
    ncclResult_t failure = ncclSuccess;
    const auto note = [&](ncclResult_t result) {
      if (result != ncclSuccess && result != ncclInProgress) failure = result;
    };
    for (int member = 0; member < group_.size() && failure == ncclSuccess; ++member) {
      if (!given[member].empty() &&
          (member == me_ || !is_lost(c.lost_to, group_.members[member]))) {
        if (with_counts) note(ncclSend(c.rows_to + member, 1, ncclInt32, member, handle_, stream_));
        note(ncclSend(static_cast<const std::byte*>(c.in) + given[member].begin * width,
                      given[member].size() * width, ncclInt8, member, handle_, stream_));
      }
      // Nothing reads the count of a piece that has no room.
      if (taken[member].empty()) continue;
      if (with_counts) note(ncclRecv(c.rows_from + member, 1, ncclInt32, member, handle_, stream_));
      note(ncclRecv(static_cast<std::byte*>(c.out) + taken[member].begin * width,
                    taken[member].size() * width, ncclInt8, member, handle_, stream_));
    }
    return failure;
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
    WaitTimer wait(deadline_);
    while (!done()) {
      if (wait.exhausted()) {
        fail(ErrorKind::kPeer, "{}: NCCL was still {} after {:g} s{}", describe(group_), action,
             wait.deadline_seconds(), last_message());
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
         describe(group_), action, ncclGetErrorString(result), last_message());
  }

  void require(cudaError_t status, std::string_view action) const {
    if (status == cudaSuccess) return;
    fail(ErrorKind::kSystem, "{}: CUDA failed while {}: {}", describe(group_), action,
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

}  // namespace lockstep::comm
