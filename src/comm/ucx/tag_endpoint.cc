#include "comm/ucx/tag_endpoint.h"

#include <poll.h>

#include <algorithm>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/wire.h"

namespace lockstep::ucx {
namespace {

constexpr Milliseconds kCloseDeadline{1000};

// Ranks of different nodes get only the network address. Two network namespaces of one machine can
// share memory, but the socket that wakes a sleeping receiver does not reach from one to the other.
struct WorkerAddresses {
  std::string whole;
  std::string network;

  LOCKSTEP_WIRE_FIELDS(whole, network)
};

Handle<ucp_worker> open_worker(ucp_context_h context) {
  const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  check(ucp_worker_create(context, &params, &worker), "creating a UCX worker");
  return {worker, ucp_worker_destroy};
}

void check_message(ucs_status_t status, const Message& message) {
  if (status == UCS_OK) return;
  check(status,
        fmt::format("{} rank {} failed", message.incoming ? "receiving from" : "sending to",
                    message.peer.value),
        ErrorKind::kPeer);
}

}  // namespace

TagEndpoint::TagEndpoint(const std::string& local_address, RankCounters& counters)
    : counters_(counters),
      context_(open_context(local_address)),
      worker_(open_worker(context_.get())) {
  check(ucp_worker_get_efd(worker_.get(), &event_fd_), "getting UCX's event descriptor");
}

TagEndpoint::~TagEndpoint() {
  if (unfinished_ == 0 && close_endpoints()) return;
  // UCX cannot cancel a message that is partly sent, and asserts if its worker goes first. So after
  // a failure the worker is left to the exit of the process. Without progress it touches no buffer.
  std::ignore = worker_.release();
  std::ignore = context_.release();
}

std::string TagEndpoint::address() const {
  return wire::encode(
      WorkerAddresses{worker_address(0), worker_address(UCP_WORKER_ADDRESS_FLAG_NET_ONLY)});
}

void TagEndpoint::connect(RankId peer, const std::string& address, bool same_node) {
  if (endpoints_.contains(peer)) return;
  const auto addresses = wire::decode<WorkerAddresses>(address);
  Endpoint& endpoint = endpoints_[peer];
  ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                         .address = reinterpret_cast<const ucp_address_t*>(
                             (same_node ? addresses.whole : addresses.network).data())};
  // Asking to hear of a lost peer rules out shared memory, so within a node only the deadline does.
  if (!same_node) {
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {[](void* lost, ucp_ep_h, ucs_status_t status) {
                            static_cast<Endpoint*>(lost)->status = status;
                          },
                          &endpoint};
  }
  check(ucp_ep_create(worker_.get(), &params, &endpoint.handle),
        fmt::format("connecting to rank {}", peer.value), ErrorKind::kPeer);
}

Message TagEndpoint::send(RankId peer, uint64_t tag, std::span<const std::byte> data) {
  const Message message{.peer = peer, .bytes = data.size()};
  const Endpoint& endpoint = endpoints_.at(peer);
  check_message(endpoint.status, message);
  const ucp_request_param_t params{};
  return track(message, ucp_tag_send_nbx(endpoint.handle, data.data(), data.size(), tag, &params));
}

Message TagEndpoint::receive(RankId peer, uint64_t tag, std::span<std::byte> data) {
  // Only a request tells how many bytes came.
  const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
  return track(
      {.peer = peer, .incoming = true, .bytes = data.size()},
      ucp_tag_recv_nbx(worker_.get(), data.data(), data.size(), tag, ~ucp_tag_t{0}, &params));
}

void TagEndpoint::lose(RankId peer) {
  track({.peer = peer}, nullptr);
}

void TagEndpoint::update(Message& message) {
  if (message.done()) return;
  ucp_tag_recv_info_t received{.length = message.bytes};
  const ucs_status_t status = message.incoming
                                  ? ucp_tag_recv_request_test(message.request, &received)
                                  : ucp_request_check_status(message.request);
  if (status == UCS_INPROGRESS) {
    // A peer that leaves is at fault only if it still owes something.
    check_message(endpoints_.at(message.peer).status, message);
    return;
  }
  ucp_request_free(std::exchange(message.request, nullptr));
  --unfinished_;
  if (status == UCS_ERR_MESSAGE_TRUNCATED ||
      (status == UCS_OK && received.length < message.bytes)) {
    fail(ErrorKind::kPeer, "rank {} sent {} than the {} bytes that this rank expects",
         message.peer.value, status == UCS_OK ? "fewer" : "more", message.bytes);
  }
  check_message(status, message);
  count(message, true);
}

bool TagEndpoint::progress() {
  bool any = false;
  while (ucp_worker_progress(worker_.get()) != 0) any = true;
  if (!any) return false;
  refused_sleeps_ = 0;
  ++counters_.transfers;
  return true;
}

void TagEndpoint::sleep() {
  ++counters_.heartbeat;
  const ucs_status_t status = ucp_worker_arm(worker_.get());
  if (status == UCS_ERR_BUSY) {
    // Usually an event has just come. But a send to a full shared-memory queue has no event at all,
    // and UCX would have us spin until the receiver, which may need this core, makes room.
    const int refusals = refused_sleeps_;
    refused_sleeps_ = std::min(refusals + 1, 8);
    if (refusals >= 2) std::this_thread::sleep_for(std::chrono::microseconds(4 << refusals));
    return;
  }
  check(status, "arming the UCX worker");
  refused_sleeps_ = 0;
  pollfd event{.fd = event_fd_, .events = POLLIN};
  poll(&event, 1, static_cast<int>(comm::WaitTimer::kLongestSleep.count()));
}

std::string TagEndpoint::worker_address(uint32_t flags) const {
  ucp_worker_attr_t attributes{
      .field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
      .address_flags = flags};
  check(ucp_worker_query(worker_.get(), &attributes), "getting this rank's UCX address");
  std::string bytes(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(worker_.get(), attributes.address);
  return bytes;
}

Message TagEndpoint::track(Message message, ucs_status_ptr_t request) {
  if (UCS_PTR_IS_ERR(request)) check_message(UCS_PTR_STATUS(request), message);
  message.request = request;
  count(message, false);
  if (message.done()) {
    count(message, true);
  } else {
    ++unfinished_;
  }
  return message;
}

void TagEndpoint::count(const Message& message, bool ended) {
  RankCounters::Messages& peer = counters_.peers.at(message.peer.value);
  ++(message.incoming ? (ended ? peer.received : peer.expected) : (ended ? peer.taken : peer.sent));
  ++counters_.transfers;
}

// Closing delivers what has been sent. Returns whether all endpoints closed in time.
bool TagEndpoint::close_endpoints() {
  std::vector<void*> closing;
  for (const auto& [peer, endpoint] : endpoints_) {
    if (endpoint.handle == nullptr) continue;
    const ucp_request_param_t params{
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = endpoint.status == UCS_OK ? 0U : uint32_t{UCP_EP_CLOSE_FLAG_FORCE}};
    void* request = ucp_ep_close_nbx(endpoint.handle, &params);
    if (UCS_PTR_IS_PTR(request)) closing.push_back(request);
  }
  comm::WaitTimer wait(kCloseDeadline);
  for (void* request : closing) {
    while (ucp_request_check_status(request) == UCS_INPROGRESS) {
      if (wait.exhausted()) return false;
      if (!progress()) std::this_thread::sleep_for(Milliseconds(1));
    }
    ucp_request_free(request);
  }
  return true;
}

}  // namespace lockstep::ucx
