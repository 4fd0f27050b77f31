#include "comm/kv_channel.h"

#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <cstring>
#include <map>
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
constexpr unsigned kPieceKind = 2;  // Its header is its serial.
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

ucs_memory_type_t memory_type_of(const KvBuffer& buffer) {
  return buffer.on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

class UcxKvChannel final : public KvChannel {
 public:
  UcxKvChannel(const std::string& local_address, const std::string& rdma_port)
      : address_(local_address),
        context_(std::make_shared<Handle<ucp_context>>(open_kv_context(local_address, rdma_port))) {
    const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h worker = nullptr;
    check(ucp_worker_create(context_->get(), &params, &worker), "creating a UCX worker");
    worker_.reset(worker);
    check(ucp_worker_get_efd(worker, &event_fd_), "getting UCX's event descriptor");
    set_handler(kMessageKind, on_message);
    set_handler(kPieceKind, on_piece_offered);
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
      std::ignore = context_->release();
      return;
    }
  }

  bool reaches_gpu_memory() const override {
    ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    check(ucp_context_query(context_->get(), &attributes), "asking UCX for its memory types");
    return (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
  }

  void register_buffer(KvBuffer& buffer) override {
    const ucp_mem_map_params_t params{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                    UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                      .address = buffer.memory.get(),
                                      .length = static_cast<size_t>(buffer.bytes),
                                      .memory_type = memory_type_of(buffer)};
    ucp_mem_h handle = nullptr;
    check(ucp_mem_map(context_->get(), &params, &handle),
          buffer.on_gpu ? "registering GPU memory for KV transfers"
                        : "registering host memory for KV transfers (see ulimit -l)");
    buffer.registration = {handle, [owner = context_, context = context_->get()](ucp_mem_h mapped) {
                             ucp_mem_unmap(context, mapped);
                           }};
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

  std::string peer_of(Link link) const override {
    const auto endpoint = endpoints_.find(link);
    ucp_ep_attr_t attributes{.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    std::array<char, NI_MAXHOST> host{};
    const bool known = endpoint != endpoints_.end() &&
                       ucp_ep_query(endpoint->second, &attributes) == UCS_OK &&
                       getnameinfo(reinterpret_cast<const sockaddr*>(&attributes.remote_sockaddr),
                                   sizeof(attributes.remote_sockaddr), host.data(), host.size(),
                                   nullptr, 0, NI_NUMERICHOST) == 0;
    return known ? host.data() : "a peer that has left";
  }

  void send(Link link, std::string bytes) override {
    const auto endpoint = endpoints_.find(link);
    if (endpoint == endpoints_.end()) return;
    if (unsent_[link] >= kMostUnsent)
      return report({.link = link, .failure = "it takes no messages"});
    ++unsent_[link];
    auto pending = std::make_unique<PendingRequest>(PendingRequest{this, link, std::move(bytes)});
    // Eager, since a rendezvous would give the peer a key to the heap.
    const ucp_request_param_t params =
        pending->params(UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER);
    void* request = ucp_am_send_nbx(endpoint->second, kMessageKind, nullptr, 0,
                                    pending->bytes.data(), pending->bytes.size(), &params);
    track(request, std::move(pending));
  }

  void send_piece(Link link, Piece piece) override {
    const auto endpoint = endpoints_.find(link);
    if (endpoint == endpoints_.end()) return;
    auto pending =
        std::make_unique<PendingRequest>(PendingRequest{this, link, {}, std::move(piece)});
    const Piece& sent = pending->piece;
    const ucp_request_param_t params =
        pending->params(UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_RNDV);
    void* request = ucp_am_send_nbx(endpoint->second, kPieceKind, &sent.serial, sizeof(sent.serial),
                                    sent.buffer->memory.get(), sent.bytes, &params);
    track(request, std::move(pending));
  }

  void expect_piece(Link link, Piece piece) override {
    const int64_t serial = piece.serial;
    if (endpoints_.contains(link)) expected_[link][serial] = std::move(piece);
  }

  void forget_piece(Link link, int64_t serial) override {
    if (const auto pieces = expected_.find(link); pieces != expected_.end())
      pieces->second.erase(serial);
  }

  void close(Link link) override {
    const auto endpoint = endpoints_.extract(link);
    if (!endpoint) return;
    links_.erase(endpoint.mapped());
    expected_.erase(link);
    unsent_.erase(link);
    auto pending = std::make_unique<PendingRequest>(PendingRequest{this, link});
    const ucp_request_param_t params = pending->params(UCP_EP_CLOSE_FLAG_FORCE);
    void* request = ucp_ep_close_nbx(endpoint.mapped(), &params);
    track(request, std::move(pending));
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
    Link link;
    std::string bytes;
    Piece piece;  // Without a buffer, unless the request moves one.

    ucp_request_param_t params(uint32_t flags) {
      ucp_request_param_t made{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS |
                                               UCP_OP_ATTR_FIELD_CALLBACK |
                                               UCP_OP_ATTR_FIELD_USER_DATA,
                               .flags = flags,
                               .cb = {.send = on_finished},
                               .user_data = this};
      if (piece.buffer) {
        made.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH;
        made.memory_type = memory_type_of(*piece.buffer);
        made.memh = static_cast<ucp_mem_h>(piece.buffer->registration.get());
      }
      return made;
    }
  };

  void set_handler(unsigned kind, ucp_am_recv_callback_t callback) {
    const ucp_am_handler_param_t handler{
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = kind,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = callback,
        .arg = this};
    check(ucp_worker_set_am_recv_handler(worker_.get(), &handler), "listening to UCX");
  }

  void progress() {
    while (events_.empty() && ucp_worker_progress(worker_.get()) != 0) continue;
  }

  void track(void* request, std::unique_ptr<PendingRequest> pending) {
    if (!UCS_PTR_IS_PTR(request)) return finish(*pending, UCS_PTR_STATUS(request));
    std::ignore = pending.release();  // To on_finished.
    ++unfinished_;
  }

  void finish(const PendingRequest& pending, ucs_status_t status) {
    if (status != UCS_OK) {
      report({.link = pending.link, .failure = ucs_status_string(status)});
    } else if (pending.piece.buffer) {
      report({.link = pending.link, .piece = pending.piece.serial});
    } else if (const auto messages = unsent_.find(pending.link); messages != unsent_.end()) {
      --messages->second;
    }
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

  void report(Event event) {
    if (endpoints_.contains(event.link)) events_.push_back(std::move(event));
  }

  // Invalid if it has been closed.
  Link link_of(ucp_ep_h endpoint) const {
    const auto found = links_.find(endpoint);
    return found == links_.end() ? Link{} : found->second;
  }

  Link sender_of(const ucp_am_recv_param_t& params) const {
    const bool known = (params.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0;
    return known ? link_of(params.reply_ep) : Link{};
  }

  // Starts to read the piece that `offer` describes, and returns true, if it is an expected one.
  bool accept_piece(Link link, int64_t serial, int64_t bytes, void* offer) {
    const auto pieces = expected_.find(link);
    if (pieces == expected_.end()) return false;
    auto piece = pieces->second.extract(serial);
    if (!piece || piece.mapped().bytes != bytes) return false;
    auto pending =
        std::make_unique<PendingRequest>(PendingRequest{this, link, {}, std::move(piece.mapped())});
    ucp_request_param_t params = pending->params(0);
    params.cb.recv_am = [](void* request, ucs_status_t status, size_t, void* data) {
      on_finished(request, status, data);
    };
    void* request = ucp_am_recv_data_nbx(worker_.get(), offer, pending->piece.buffer->memory.get(),
                                         bytes, &params);
    track(request, std::move(pending));
    return true;
  }

  // If it cannot be accepted, the caller hears of that.
  static void on_connection(ucp_conn_request_h request, void* self) {
    Link link;
    static_cast<UcxKvChannel*>(self)->open(
        {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request}, link);
  }

  static ucs_status_t on_message(void* self, const void*, size_t, void* data, size_t bytes,
                                 const ucp_am_recv_param_t* params) {
    auto& channel = *static_cast<UcxKvChannel*>(self);
    if ((params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      channel.report({channel.sender_of(*params), {static_cast<const char*>(data), bytes}});
    }
    return UCS_OK;
  }

  static ucs_status_t on_piece_offered(void* self, const void* header, size_t header_bytes,
                                       void* offer, size_t bytes,
                                       const ucp_am_recv_param_t* params) {
    auto& channel = *static_cast<UcxKvChannel*>(self);
    const Link link = channel.sender_of(*params);
    int64_t serial = 0;
    if ((params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0 && header_bytes == sizeof(serial)) {
      std::memcpy(&serial, header, sizeof(serial));
      if (channel.accept_piece(link, serial, static_cast<int64_t>(bytes), offer)) {
        return UCS_INPROGRESS;
      }
    }
    channel.report({.link = link, .failure = "it sent something that was not asked for"});
    return UCS_OK;
  }

  static void on_lost(void* self, ucp_ep_h endpoint, ucs_status_t status) {
    auto& channel = *static_cast<UcxKvChannel*>(self);
    channel.report({.link = channel.link_of(endpoint), .failure = ucs_status_string(status)});
  }

  static void on_finished(void* request, ucs_status_t status, void* data) {
    const std::unique_ptr<PendingRequest> pending(static_cast<PendingRequest*>(data));
    --pending->channel->unfinished_;
    pending->channel->finish(*pending, status);
    ucp_request_free(request);
  }

  std::string address_;
  std::unordered_map<Link, ucp_ep_h> endpoints_;
  std::unordered_map<ucp_ep_h, Link> links_;
  std::map<Link, std::map<int64_t, Piece>> expected_;  // By serial.
  std::unordered_map<Link, int> unsent_;
  std::vector<Event> events_;
  int64_t next_link_ = 0;
  int64_t unfinished_ = 0;
  int event_fd_ = -1;
  std::shared_ptr<Handle<ucp_context>> context_;  // Registrations share it.
  Handle<ucp_worker> worker_{nullptr, ucp_worker_destroy};
  Handle<ucp_listener> listener_{nullptr, ucp_listener_destroy};
};

}  // namespace
}  // namespace ucx

std::unique_ptr<KvChannel> make_ucx_kv_channel(const std::string& local_address,
                                               const std::string& rdma_port) {
  return std::make_unique<ucx::UcxKvChannel>(local_address, rdma_port);
}

}  // namespace lockstep
