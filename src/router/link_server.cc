#include "router/link_server.h"

#include <sys/eventfd.h>

#include <list>
#include <mutex>

#include "base/error.h"
#include "base/log.h"
#include "base/waking_time.h"
#include "router/router_connection.h"

namespace lockstep::router {
namespace {

constexpr size_t kMostLinks = 256;
constexpr Milliseconds kLinkTick{50};

// A router can do what the keys allow over HTTP, and so needs the stronger of them. To a decode
// cell it also names the cells whose KV that one will trust, which is for a holder of the join
// token.
Credentials credentials_for_routers(Credentials credentials, CellRole role) {
  if (role != CellRole::kDecode) {
    credentials.weakest_accepted =
        Credentials{credentials.api_key, credentials.admin_key}.required();
  }
  return credentials;
}

}  // namespace

// What other threads hand to the links' thread.
class LinkServer::Inbox {
 public:
  Inbox() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!event_.valid()) fail_errno("cannot create an event descriptor");
  }

  void wake_thread() const { eventfd_write(event_.get(), 1); }
  pollfd interest() const { return {.fd = event_.get(), .events = POLLIN}; }

  void add(UniqueFd socket) {
    const std::lock_guard lock(mutex_);
    sockets_.push_back(std::move(socket));
    wake_thread();
  }

  std::vector<UniqueFd> take() {
    eventfd_t rings = 0;
    eventfd_read(event_.get(), &rings);
    const std::lock_guard lock(mutex_);
    return std::exchange(sockets_, {});
  }

 private:
  UniqueFd event_;
  std::mutex mutex_;
  std::vector<UniqueFd> sockets_;
};

LinkServer::LinkServer() : inbox_(std::make_shared<Inbox>()) {}

LinkServer::~LinkServer() {
  if (front_ == nullptr) return;
  front_->close();
  thread_.request_stop();
  inbox_->wake_thread();
}

std::function<void(UniqueFd)> LinkServer::socket_sink() const {
  return [inbox = inbox_](UniqueFd socket) { inbox->add(std::move(socket)); };
}

void LinkServer::start(Front& front, LinkServerOptions options, const FrontConfig& front_config) {
  front_ = &front;
  Acceptor acceptor(LinkKind::kRouter,
                    credentials_for_routers(options.credentials, options.identity.role));
  LinkContext context{.front = front,
                      .build = std::move(options.build),
                      .identity = std::move(options.identity),
                      .prefill_cells = std::move(options.prefill_cells),
                      .tokenizer = front_config.tokenizer_digest(),
                      .front_config = wire::encode(front_config),
                      .wake_thread = [inbox = inbox_] { inbox->wake_thread(); }};
  thread_ =
      std::jthread([this, context = std::move(context), acceptor = std::move(acceptor)](
                       const std::stop_token& stop) mutable { serve(context, acceptor, stop); });
}

void LinkServer::serve(LinkContext& context, Acceptor& acceptor, const std::stop_token& stop) {
  std::list<RouterConnection> links;
  Stopwatch stopwatch;
  while (!stop.stop_requested()) {
    for (UniqueFd& socket : inbox_->take()) acceptor.adopt(std::move(socket));
    for (AcceptedConnection& connection : acceptor.poll()) {
      try {
        if (links.size() < kMostLinks) links.emplace_back(context, std::move(connection));
      } catch (const Error& error) {
        log::debug("refused a router: {}", error.what());
      }
    }
    const double seconds = waking(stopwatch.lap());
    links.remove_if([&](RouterConnection& link) { return !link.turn(seconds); });
    std::vector<pollfd> interests = {inbox_->interest()};
    acceptor.add_interests(interests);
    for (const RouterConnection& link : links) interests.push_back(link.interest());
    wait_for(interests, kLinkTick);
  }
  for (RouterConnection& link : links) link.flush_updates();
}

}  // namespace lockstep::router
