#include "router/link_server.h"

#include <sys/eventfd.h>

#include <list>
#include <mutex>

#include "base/error.h"
#include "base/waking_time.h"
#include "router/served_link.h"

namespace lockstep::router {
namespace {

constexpr size_t kMostLinks = 256;
constexpr Milliseconds kLinkTick{50};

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

void LinkServer::start(Front& front, std::string build, CellIdentity identity,
                       const ModelCard& card) {
  front_ = &front;
  LinkHost host{.front = front,
                .build = std::move(build),
                .identity = std::move(identity),
                .tokenizer = card.tokenizer_digest(),
                .card = wire::encode(card),
                .ring = [inbox = inbox_] { inbox->ring(); }};
  thread_ = std::jthread(
      [this, host = std::move(host)](const std::stop_token& stop) mutable { serve(host, stop); });
}

void LinkServer::serve(LinkHost& host, const std::stop_token& stop) {
  std::list<ServedLink> links;
  Stopwatch stopwatch;
  while (!stop.stop_requested()) {
    for (UniqueFd& socket : inbox_->take()) {
      if (links.size() < kMostLinks) links.emplace_back(host, std::move(socket));
    }
    const double seconds = waking(stopwatch.lap());
    links.remove_if([&](ServedLink& link) { return !link.turn(seconds); });
    std::vector<pollfd> interests = {inbox_->interest()};
    for (const ServedLink& link : links) interests.push_back(link.interest());
    wait_for(interests, kLinkTick);
  }
  for (ServedLink& link : links) link.part();
}

}  // namespace lockstep::router
