#include "router/link_server.h"

#include <sys/eventfd.h>

#include <list>
#include <mutex>

#include "base/error.h"
#include "base/log.h"
#include "base/waking_time.h"
#include "router/served_link.h"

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
  Inbox() : bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!bell_.valid()) fail_errno("cannot create an event descriptor");
  }

  void ring() const { eventfd_write(bell_.get(), 1); }
  pollfd interest() const { return {.fd = bell_.get(), .events = POLLIN}; }

  void add(UniqueFd socket) {
    const std::lock_guard lock(mutex_);
    sockets_.push_back(std::move(socket));
    ring();
  }

  std::vector<UniqueFd> take() {
    eventfd_t rings = 0;
    eventfd_read(bell_.get(), &rings);
    const std::lock_guard lock(mutex_);
    return std::exchange(sockets_, {});
  }

 private:
  UniqueFd bell_;
  std::mutex mutex_;
  std::vector<UniqueFd> sockets_;
};

LinkServer::LinkServer() : inbox_(std::make_shared<Inbox>()) {}

LinkServer::~LinkServer() {
  if (front_ == nullptr) return;
  front_->close();
  thread_.request_stop();
  inbox_->ring();
}

std::function<void(UniqueFd)> LinkServer::door() const {
  return [inbox = inbox_](UniqueFd socket) { inbox->add(std::move(socket)); };
}

void LinkServer::start(Front& front, LinkServerOptions options, const ModelCard& card) {
  front_ = &front;
  Acceptor acceptor(LinkKind::kRouter,
                    credentials_for_routers(options.credentials, options.identity.role));
  LinkHost host{.front = front,
                .build = std::move(options.build),
                .identity = std::move(options.identity),
                .prefill_cells = std::move(options.prefill_cells),
                .tokenizer = card.tokenizer_digest(),
                .card = wire::encode(card),
                .ring = [inbox = inbox_] { inbox->ring(); }};
  thread_ = std::jthread([this, host = std::move(host), acceptor = std::move(acceptor)](
                             const std::stop_token& stop) mutable { serve(host, acceptor, stop); });
}

void LinkServer::serve(LinkHost& host, Acceptor& acceptor, const std::stop_token& stop) {
  std::list<ServedLink> links;
  Stopwatch stopwatch;
  while (!stop.stop_requested()) {
    for (UniqueFd& socket : inbox_->take()) acceptor.adopt(std::move(socket));
    for (AcceptedConnection& connection : acceptor.poll()) {
      try {
        if (links.size() < kMostLinks) links.emplace_back(host, std::move(connection));
      } catch (const Error& error) {
        log::debug("refused a router: {}", error.what());
      }
    }
    const double seconds = waking(stopwatch.lap());
    links.remove_if([&](ServedLink& link) { return !link.turn(seconds); });
    std::vector<pollfd> interests = {inbox_->interest()};
    acceptor.add_interests(interests);
    for (const ServedLink& link : links) interests.push_back(link.interest());
    wait_for(interests, kLinkTick);
  }
  for (ServedLink& link : links) link.part();
}

}  // namespace lockstep::router
