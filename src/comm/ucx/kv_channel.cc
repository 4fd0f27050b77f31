#include "comm/kv_channel.h"

#include <netdb.h>
#include <netinet/in.h>

#include <thread>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "comm/common.h"
#include "comm/ucx/context.h"
#include "net/socket.h"

namespace lockstep {
namespace ucx {
namespace {

constexpr unsigned kMessageKind = 1;
constexpr Milliseconds kChannelCloseDeadline{1000};

using Address = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// UCX looks for a connection's address among those of the interfaces, and so fails on any loopback
// address but this one. Debian gives a machine's own name 127.0.1.1.
Address parse_address(const std::string& given, uint16_t port) {
  const std::string address = is_loopback(given) ? "127.0.0.1" : given;
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* parsed = nullptr;
  if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &parsed) != 0) {
    fail(ErrorKind::kPeer, "'{}' is not a numeric address", address);
  }
  return {parsed, freeaddrinfo};
}

class UcxKvChannel final : public KvChannel {
 public:
  explicit UcxKvChannel(const std::string& local_address)
      : address_(local_address), context_(open_context_for_calls(local_address)) {
    const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h worker = nullptr;
    check(ucp_worker_create(context_.get(), &params, &worker), "creating a UCX worker");
    worker_.reset(worker);
    check(ucp_worker_get_efd(worker, &event_fd_), "getting UCX's event descriptor");
    const ucp_am_handler_param_t handler{
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = kMessageKind,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = on_message,
        .arg = this};
    check(ucp_worker_set_am_recv_handler(worker, &handler), "listening to UCX");
  }

  ~UcxKvChannel() override {
    listener_.reset();
    while (!endpoints_.empty()) UcxKvChannel::close(endpoints_.begin()->first);
    for (comm::WaitTimer backoff(kChannelCloseDeadline); unfinished_ > 0;) {
      if (ucp_worker_progress(worker_.get()) != 0) continue;
      std::this_thread::sleep_for(Milliseconds(1));
      if (!backoff.exhausted()) continue;
      // UCX asserts if a worker goes before its requests.
      std::ignore = worker_.release();
      std::ignore = context_.release();
      return;
    }
  }

  uint16_t listen() override {
    const Address address = parse_address(address_, 0);
    const ucp_listener_params_t params{
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {address->ai_addr, address->ai_addrlen},
        .conn_handler = {on_connection, this}};
    ucp_listener_h listener = nullptr;
    check(ucp_listener_create(worker_.get(), &params, &listener),
          fmt::format("listening for KV transfers on {}", address_));
    listener_.reset(listener);
    ucp_listener_attr_t bound{.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    check(ucp_listener_query(listener, &bound), "finding the port for KV transfers");
    // The port lies at the same offset in both families.
    return ntohs(reinterpret_cast<const sockaddr_in&>(bound.sockaddr).sin_port);
  }

  Link connect(const std::string& host, uint16_t port) override {
    const Address address = parse_address(host, port);
    Link link;
    check(open({.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                .sockaddr = {address->ai_addr, address->ai_addrlen}},
               link),
          "cannot connect", ErrorKind::kPeer);
    return link;
  }

  void send(Link link, std::string bytes) override {
    const auto endpoint = endpoints_.find(link);
    if (endpoint == endpoints_.end()) return;
    auto pending = std::make_unique<PendingRequest>(PendingRequest{this, std::move(bytes)});
    // Eager, since a rendezvous would let the peer at our memory for as long as it likes.
    const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS |
                                                     UCP_OP_ATTR_FIELD_CALLBACK |
                                                     UCP_OP_ATTR_FIELD_USER_DATA,
                                     .flags = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER,
                                     .cb = {.send = on_finished},
                                     .user_data = pending.get()};
    void* request = ucp_am_send_nbx(endpoint->second, kMessageKind, nullptr, 0,
                                    pending->bytes.data(), pending->bytes.size(), &params);
    if (UCS_PTR_IS_ERR(request)) on_lost(this, endpoint->second, UCS_PTR_STATUS(request));
    track(request, std::move(pending));
  }

  void close(Link link) override {
    const auto endpoint = endpoints_.extract(link);
    if (!endpoint) return;
    links_.erase(endpoint.mapped());
    auto pending = std::make_unique<PendingRequest>(PendingRequest{this});
    const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS |
                                                     UCP_OP_ATTR_FIELD_CALLBACK |
                                                     UCP_OP_ATTR_FIELD_USER_DATA,
                                     .flags = UCP_EP_CLOSE_FLAG_FORCE,
                                     .cb = {.send = on_finished},
                                     .user_data = pending.get()};
    track(ucp_ep_close_nbx(endpoint.mapped(), &params), std::move(pending));
  }

  std::vector<Event> receive() override {
    progress();
    std::vector<Event> events = std::exchange(events_, {});
    for (const Event& event : events) {
      if (!event.failure.empty()) close(event.link);
    }
    return events;
  }

  pollfd arm() override {
    if (!events_.empty() || ucp_worker_arm(worker_.get()) != UCS_OK) {
      std::this_thread::yield();
      wake();
    }
    return {.fd = event_fd_, .events = POLLIN};
  }

  void wake() override { ucp_worker_signal(worker_.get()); }

 private:
  // What has to live until a request has finished.
  struct PendingRequest {
    UcxKvChannel* channel = nullptr;
    std::string bytes;
  };

  void progress() {
    while (events_.empty() && ucp_worker_progress(worker_.get()) != 0) continue;
  }

  void track(void* request, std::unique_ptr<PendingRequest> pending) {
    if (!UCS_PTR_IS_PTR(request)) return;
    std::ignore = pending.release();  // To on_finished.
    ++unfinished_;
  }

  ucs_status_t open(ucp_ep_params_t params, Link& link) {
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {on_lost, this};
    ucp_ep_h endpoint = nullptr;
    const ucs_status_t status = ucp_ep_create(worker_.get(), &params, &endpoint);
    if (status != UCS_OK) return status;
    link = {next_link_++};
    endpoints_[link] = endpoint;
    links_[endpoint] = link;
    return status;
  }

  void report(ucp_ep_h endpoint, std::string bytes, std::string failure) {
    const auto found = links_.find(endpoint);
    if (found == links_.end()) return;
    events_.push_back({found->second, std::move(bytes), std::move(failure)});
  }

  // If it cannot be accepted, the caller hears of that.
  static void on_connection(ucp_conn_request_h request, void* self) {
    Link link;
    static_cast<UcxKvChannel*>(self)->open(
        {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request}, link);
  }

  static ucs_status_t on_message(void* self, const void*, size_t, void* data, size_t bytes,
                                 const ucp_am_recv_param_t* params) {
    const bool has_sender = (params->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0;
    if (has_sender && (params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      static_cast<UcxKvChannel*>(self)->report(params->reply_ep,
                                               {static_cast<const char*>(data), bytes}, "");
    }
    return UCS_OK;
  }

  static void on_lost(void* self, ucp_ep_h endpoint, ucs_status_t status) {
    static_cast<UcxKvChannel*>(self)->report(endpoint, "", ucs_status_string(status));
  }

  static void on_finished(void* request, ucs_status_t, void* data) {
    const std::unique_ptr<PendingRequest> pending(static_cast<PendingRequest*>(data));
    --pending->channel->unfinished_;
    ucp_request_free(request);
  }

  std::string address_;
  std::unordered_map<Link, ucp_ep_h> endpoints_;
  std::unordered_map<ucp_ep_h, Link> links_;
  std::vector<Event> events_;
  int64_t next_link_ = 0;
  int64_t unfinished_ = 0;
  int event_fd_ = -1;
  Handle<ucp_context> context_;
  Handle<ucp_worker> worker_{nullptr, ucp_worker_destroy};
  Handle<ucp_listener> listener_{nullptr, ucp_listener_destroy};
};

}  // namespace
}  // namespace ucx

std::unique_ptr<KvChannel> make_ucx_kv_channel(const std::string& local_address) {
  return std::make_unique<ucx::UcxKvChannel>(local_address);
}

}  // namespace lockstep
