#include "net/acceptor.h"

#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "net/socket.h"

namespace lockstep {
namespace {

constexpr size_t kMostPending = 256;
// A flood must not keep the owner from its other work.
constexpr size_t kMostAcceptsInOnePoll = kMostPending / 4;
constexpr double kSecondsToRespond = 60;
constexpr double kSecondsBetweenWarnings = 5;

}  // namespace

void Acceptor::adopt(UniqueFd socket) {
  if (pending_.size() == kMostPending) pending_.pop_front();
  pending_.push_back({Channel(std::move(socket)), ListenerHandshake(kind_)});
  PendingConnection& pending = pending_.back();
  pending.channel.set_message_limit(kMostHandshakeBytes);
  pending.channel.send(pending.handshake.challenge());
}

std::vector<AcceptedConnection> Acceptor::poll() {
  for (const UniqueFd& listener : listeners_) {
    for (size_t count = 0; count < kMostAcceptsInOnePoll; ++count) {
      UniqueFd socket = accept_from(listener);
      if (!socket.valid()) break;
      adopt(std::move(socket));
    }
  }
  std::vector<AcceptedConnection> accepted;
  pending_.remove_if([&](PendingConnection& pending) {
    try {
      return advance(pending, accepted);
    } catch (const Error& error) {
      log::debug("dropped a connection in its handshake: {}", error.what());
      return true;
    }
  });
  return accepted;
}

bool Acceptor::advance(PendingConnection& pending, std::vector<AcceptedConnection>& accepted) {
  Channel& channel = pending.channel;
  const std::optional<std::string> response = channel.receive();
  if (!response) return channel.closed() || seconds_since(pending.arrived) > kSecondsToRespond;
  ListenerHandshake::Outcome outcome = pending.handshake.judge(*response, credentials_);
  if (!outcome.proven && seconds_since(last_warning_) >= kSecondsBetweenWarnings) {
    last_warning_ = Clock::now();
    log::warning("refused a connection from {} to port {}: its {} is missing or different",
                 peer_address(channel.fd()), local_port(channel.fd()),
                 name_of(credentials_.required()));
  }
  channel.send(outcome.verdict);
  if (outcome.proven) {
    accepted.push_back({std::move(channel), *outcome.proven, std::move(outcome.hello)});
  }
  return true;
}

void Acceptor::add_interests(std::vector<pollfd>& interests) const {
  for (const UniqueFd& listener : listeners_) {
    interests.push_back({.fd = listener.get(), .events = POLLIN});
  }
  for (const PendingConnection& pending : pending_) interests.push_back(pending.channel.interest());
}

}  // namespace lockstep
