// Two kernels, each with a block of one thread for every member of the rail. The first asks the
// adapter to put that member's rows, their count and a signal, and ends at once. The second polls
// for the member's own signal. The link bounds it. Copies take rows into and out of the adapter's
// window.
//
// A Dispatch and a Combine have buffers of their own, and every member signals every other in both,
// even with no row. So a member that writes to a buffer again has had a signal that its owner sent
// after emptying it.
#include "comm/nccl/gin_rail.h"

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7)
#ifdef __clang__  // NCCL's headers are written for nvcc.
#undef __CUDACC__
#define __CUDACC__ 1  // NOLINT(bugprone-reserved-identifier)
#define typeof __typeof__
#endif
#include <nccl_device.h>

#include "backend/cuda/context.h"
#include "backend/cuda/handles.h"

namespace lockstep::comm {

struct GinRail::State {
  TransportOptions options;
  ncclDevComm rail{};
  ncclWindow_t window = nullptr;
  std::byte* memory = nullptr;  // The window's: a count for each signal, and then the buffers.
  int32_t* stamp = nullptr;     // Progress::op, as the device sees it.
  volatile int32_t* overdue = nullptr;
};

namespace {

namespace gpu = lockstep::cuda;

constexpr const char* kFailure = "cannot exchange rows between nodes";
constexpr int kSignals = 2 * kMostRailNodes;  // For each micro-batch and sender.
constexpr int64_t kCountBytes = NCCL_WIN_REQUIRED_ALIGNMENT;
static_assert(kSignals * sizeof(int32_t) <= kCountBytes);

struct RailHop {
  ncclWindow_t window;
  const volatile int32_t* counts;
  int64_t outbox;  // Both are offsets in the window.
  int64_t inbox;
  int64_t room_bytes;  // Of each member's piece, in either.
  int64_t row_bytes;
  int first_signal;
  const int32_t* rows_to;
  int32_t* rows_from;  // Null on the way back, when it is known.

  volatile int32_t* stamp;
  int32_t op;
  volatile int32_t* overdue;
  int64_t deadline_nanoseconds;
};

__device__ int64_t nanoseconds() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void put_rows(const __grid_constant__ ncclDevComm rail, RailHop hop) {
  const int member = blockIdx.x;
  if (member == rail.rank) return;
  const ncclGin gin(rail, 0);
  const ncclTeam team = ncclTeamWorld(rail);
  const int32_t rows = hop.rows_to[member];
  if (rows > 0) {
    gin.put(team, member, hop.window, hop.inbox + rail.rank * hop.room_bytes, hop.window,
            hop.outbox + member * hop.room_bytes, rows * hop.row_bytes);
  }
  // A signal shows only once all earlier puts to that member have landed.
  const ncclGin_SignalInc own{static_cast<ncclGinSignal_t>(hop.first_signal + rail.rank)};
  if (hop.rows_from != nullptr) {
    gin.putValue(team, member, hop.window, own.signal * sizeof(int32_t), rows, own);
  } else {
    gin.signal(team, member, own);
  }
}

__global__ void await_rows(const __grid_constant__ ncclDevComm rail, RailHop hop) {
  constexpr int64_t kLongWait = 10'000'000;
  const int member = blockIdx.x;
  const int signal = hop.first_signal + member;
  if (member != rail.rank) {
    const ncclGin gin(rail, 0);
    const uint64_t awaited = ++*gin.getSignalShadowPtr(signal);
    for (const int64_t since = nanoseconds(); gin.readSignal(signal) < awaited;) {
      const int64_t waited = nanoseconds() - since;
      if (waited > kLongWait) *hop.stamp = hop.op;  // Ops that ran meanwhile have stamped theirs.
      if (waited < hop.deadline_nanoseconds) continue;
      *hop.overdue = member;
      __threadfence_system();
      __trap();
    }
  }
  if (hop.rows_from == nullptr) return;
  hop.rows_from[member] = member == rail.rank ? hop.rows_to[member] : hop.counts[signal];
}

RailHop hop_of(const GinRail::State& state, const Collective& c) {
  const bool outward = c.pattern == op::Pattern::kDispatch;
  const int64_t buffer_bytes = state.options.rail_bytes;
  const int64_t outbox =
      kCountBytes + ((outward ? 0 : 2) + (c.second_micro_batch ? 4 : 0)) * buffer_bytes;
  return {.window = state.window,
          .counts = reinterpret_cast<const int32_t*>(state.memory),
          .outbox = outbox,
          .inbox = outbox + buffer_bytes,
          .room_bytes = buffer_bytes / state.rail.nRanks,
          .row_bytes = c.row_elements * size_of(c.dtype),
          .first_signal = c.second_micro_batch ? kMostRailNodes : 0,
          .rows_to = c.rows_to,
          .rows_from = outward ? c.rows_from : nullptr,
          .stamp = state.stamp,
          .op = c.op,
          .overdue = state.overdue,
          .deadline_nanoseconds = std::chrono::nanoseconds(state.options.deadline).count()};
}

cudaStream_t stream_of(const GinRail::State& state) {
  return static_cast<cudaStream_t>(state.options.stream);
}

// `count` pieces of so many bytes, each `pitch` after the one before.
void copy_pieces(const GinRail::State& state, std::byte* to, int64_t to_pitch,
                 const std::byte* from, int64_t from_pitch, int64_t bytes, int count) {
  if (bytes == 0) return;
  gpu::check(cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, bytes, count,
                               cudaMemcpyDeviceToDevice, stream_of(state)),
             kFailure);
}

// Calls visit(first member, members, bytes of each, offset end to end) for each run of equal rooms.
template <class Visit>
void for_each_run(const std::vector<int64_t>& rooms, DType dtype, Visit visit) {
  int64_t offset = 0;
  for (int first = 0, end = 0; first < std::ssize(rooms); first = end) {
    while (end < std::ssize(rooms) && rooms[end] == rooms[first]) ++end;
    visit(first, end - first, rooms[first] * size_of(dtype), offset);
    offset += (end - first) * rooms[first] * size_of(dtype);
  }
}

}  // namespace

std::string GinRail::obstacle() {
  int version = 0;
  ncclGetVersion(&version);
  // The kernels hold a part of the library.
  if (version == NCCL_VERSION_CODE) return "";
  return "lockstep was built with NCCL " + std::to_string(NCCL_VERSION_CODE) + ", and runs with " +
         std::to_string(version);
}

bool GinRail::connect(ncclComm_t communicator, const TransportOptions& options,
                      const Await& await) {
  state_ = new State{options};
  state_->overdue = new (gpu::allocate_pinned(sizeof(int32_t)).release()) int32_t{-1};
  void* mapped = nullptr;
  gpu::check(cudaHostGetDevicePointer(&mapped, options.progress, 0), kFailure);
  state_->stamp = reinterpret_cast<int32_t*>(&static_cast<Progress*>(mapped)->op);
#ifdef NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
  ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
  ncclDevCommRequirements needs{};
#endif
  needs.ginForceEnable = true;
  needs.ginSignalCount = kSignals;
  return await(ncclDevCommCreate(communicator, &needs, &state_->rail));
}

bool GinRail::register_buffers(ncclComm_t communicator, int buffers, const Await& await) {
  State& state = *state_;
  const int64_t bytes = round_up(kCountBytes + buffers * state.options.rail_bytes, kCountBytes);
  if (ncclMemAlloc(reinterpret_cast<void**>(&state.memory), bytes) != ncclSuccess) {
    gpu::check(cudaErrorMemoryAllocation, "cannot allocate the network adapter's buffers");
  }
  return await(ncclCommWindowRegister(communicator, state.memory, bytes, &state.window,
                                      NCCL_WIN_COLL_SYMMETRIC)) &&
         state.window != nullptr;
}

void GinRail::send(const Collective& c) const {
  const State& state = *state_;
  const RailHop hop = hop_of(state, c);
  std::byte* outbox = state.memory + hop.outbox;
  for_each_run(c.in_rooms, c.dtype, [&](int first, int count, int64_t bytes, int64_t offset) {
    copy_pieces(state, outbox + first * hop.room_bytes, hop.room_bytes,
                static_cast<const std::byte*>(c.in) + offset, bytes, bytes, count);
  });
  put_rows<<<state.rail.nRanks, 1, 0, stream_of(state)>>>(state.rail, hop);
  gpu::check(cudaGetLastError(), kFailure);
  const int64_t own = state.rail.rank * hop.room_bytes;
  copy_pieces(state, state.memory + hop.inbox + own, hop.room_bytes, outbox + own, hop.room_bytes,
              c.in_rooms[state.rail.rank] * size_of(c.dtype), 1);
}

void GinRail::receive(const Collective& c) const {
  const State& state = *state_;
  const RailHop hop = hop_of(state, c);
  await_rows<<<state.rail.nRanks, 1, 0, stream_of(state)>>>(state.rail, hop);
  gpu::check(cudaGetLastError(), kFailure);
  for_each_run(c.out_rooms, c.dtype, [&](int first, int count, int64_t bytes, int64_t offset) {
    copy_pieces(state, static_cast<std::byte*>(c.out) + offset, bytes,
                state.memory + hop.inbox + first * hop.room_bytes, hop.room_bytes, bytes, count);
  });
}

std::optional<int> GinRail::overdue_member() const {
  const int member = *state_->overdue;
  return member < 0 ? std::nullopt : std::optional(member);
}

}  // namespace lockstep::comm
#else
namespace lockstep::comm {

std::string GinRail::obstacle() {
  return "lockstep was built with an NCCL before 2.28.7";
}

// With that obstacle, nothing calls these.
bool GinRail::connect(ncclComm_t, const TransportOptions&, const Await&) {
  return false;
}
bool GinRail::register_buffers(ncclComm_t, int, const Await&) {
  return false;
}
void GinRail::send(const Collective&) const {}
void GinRail::receive(const Collective&) const {}
std::optional<int> GinRail::overdue_member() const {
  return {};
}

}  // namespace lockstep::comm
#endif
