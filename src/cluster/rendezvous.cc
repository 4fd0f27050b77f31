#include "cluster/rendezvous.h"

#include <algorithm>
#include <array>

#include "cluster/facts.h"
#include "cluster/join_token.h"

namespace lockstep {
namespace {

constexpr uint32_t kMostHelloBytes = 1 << 10;
constexpr uint32_t kMostJoinBytes = 1 << 20;
constexpr size_t kMostStrangers = 256;
constexpr double kSecondsToJoin = 60;  // It includes the node's checks of itself.
constexpr double kSecondsToTurnAway = 5;
constexpr double kSecondsBetweenWarnings = 1;

std::string who_is(const Hello& hello) {
  return fmt::format("node {} ({})", hello.node, hello.host);
}

}  // namespace

Rendezvous::Rendezvous(const Membership& membership, const CellSpec& cell)
    : membership_(membership), welcome_{.layout = cell.layout, .policy = cell.policy} {
  if (cell.layout.nodes == 1) return;
  listener_ = listen_on(membership.leader.value());
  if (membership.token.empty() && !is_loopback(local_address(listener_.get()))) {
    log::warning(
        "anyone who can reach port {} may join this cell and read its prompts: set {} to the same "
        "secret on every node",
        membership.leader->port, kJoinTokenVariable);
  }
}

void Rendezvous::poll(const Acceptor& acceptor) {
  if (!listener_.valid()) return;
  accept_connections();
  pending_.remove_if([&](PendingConnection& pending) { return serve(pending, acceptor); });
}

void Rendezvous::accept_connections() {
  // A flood must not keep the leader from the rest of its turn.
  for (size_t count = 0; count < kMostStrangers / 4; ++count) {
    UniqueFd socket = accept_from(listener_);
    if (!socket.valid()) return;
    if (pending_.size() == kMostStrangers) {
      const auto mute = std::ranges::find(
          pending_, false, [](const PendingConnection& any) { return any.hello.has_value(); });
      pending_.erase(mute != pending_.end() ? mute : pending_.begin());
    }
    PendingConnection& pending =
        pending_.emplace_back(PendingConnection{Channel(std::move(socket)), make_nonce()});
    pending.channel.set_message_limit(kMostHelloBytes);
    pending.channel.send(wire::encode(Challenge{.nonce = pending.nonce}));
  }
}

bool Rendezvous::serve(PendingConnection& pending, const Acceptor& acceptor) {
  while (const std::optional<std::string> message = pending.channel.receive()) {
    std::variant<Hello, Join> decoded;
    try {
      if (pending.hello) {
        decoded = wire::decode<Join>(*message);
      } else {
        decoded = wire::decode<Hello>(*message);
      }
    } catch (const Error& error) {
      log::debug("dropped a connection to the leader's port: {}", error.what());
      return true;
    }
    if (pending.hello) {
      admit(pending, std::get<Join>(std::move(decoded)), acceptor);
      return true;
    }
    if (greet(pending, std::get<Hello>(std::move(decoded)), acceptor)) return true;
  }
  return pending.channel.closed() || seconds_since(pending.arrived) > kSecondsToJoin;
}

bool Rendezvous::greet(PendingConnection& pending, Hello hello, const Acceptor& acceptor) {
  if (hello.magic != kJoinMagic) return true;
  const auto turn_down = [&](const std::string& why) {
    const std::string text = fmt::format("node 0 has refused {}: {}", who_is(hello), why);
    warn(text);
    refuse(pending, {ErrorKind::kInput, text});
    return true;
  };
  const JoinProof proof{membership_.token, pending.nonce, hello.nonce};
  if (!proof.accepts(hello.proof, JoinProof::Role::kFollower)) {
    return turn_down(fmt::format("its {} is missing or different", kJoinTokenVariable));
  }
  const auto held = tickets_.find(hello.node);
  if (hello.ticket != 0 && (held == tickets_.end() || held->second != hello.ticket)) {
    return turn_down("it is left over from an earlier run, or has been replaced");
  }
  // Another build could not read the Welcome.
  const std::array builds = {Fact{"the build of lockstep", membership_.build},
                             Fact{"the build of lockstep", hello.build}};
  const auto conflict = find_conflict({&builds[0], 1}, {&builds[1], 1}, who_is(hello));
  if (closed_ || conflict) {
    const Fault fault = closed_ ? *closed_ : Fault{ErrorKind::kInput, *conflict};
    seen_.insert(hello.node);
    refuse(pending, fault);
    acceptor.on_conflict(fault);
    return true;
  }
  pending.ticket = hello.ticket != 0 ? hello.ticket : hash_bytes(make_nonce()) | 1;
  welcome_.ticket = pending.ticket;
  welcome_.proof = proof.by(JoinProof::Role::kLeader);
  pending.channel.send(wire::encode(NodeCommand(welcome_)));
  pending.channel.set_message_limit(kMostJoinBytes);
  pending.hello = std::move(hello);
  return false;
}

void Rendezvous::admit(PendingConnection& pending, Join join, const Acceptor& acceptor) {
  const Hello& hello = *pending.hello;
  const std::optional<Fault> fault = closed_ ? closed_ : objection(hello, join, acceptor);
  seen_.insert(hello.node);
  if (fault) {
    refuse(pending, *fault);
    acceptor.on_conflict(*fault);
    return;
  }
  tickets_[hello.node] = pending.ticket;
  std::string address = local_address(pending.channel.fd());
  acceptor.admit({hello.node, std::move(address), std::move(join.info),
                  std::make_unique<RemoteNode>(std::move(pending.channel))});
}

std::optional<Fault> Rendezvous::objection(const Hello& hello, const Join& join,
                                           const Acceptor& acceptor) const {
  const std::string who = who_is(hello);
  if (join.failure) {
    return Fault{join.failure->kind,
                 fmt::format("{} cannot start: {}", who, join.failure->message)};
  }
  if (auto conflict = find_conflict(membership_.facts, join.facts, who)) {
    return Fault{ErrorKind::kInput, std::move(*conflict)};
  }
  const int nodes = welcome_.layout.nodes;
  // One with a ticket has held this place, and has given up its old connection.
  if (hello.node > 0 && hello.node < nodes && (hello.ticket != 0 || acceptor.vacant(hello.node))) {
    return {};
  }
  return Fault{ErrorKind::kInput,
               fmt::format("{} claims a --node-rank that is taken or out of range: give the {} "
                           "nodes the ranks 0 to {}, each once",
                           who, nodes, nodes - 1)};
}

void Rendezvous::refuse(PendingConnection& pending, const Fault& fault) {
  pending.channel.send(wire::encode(NodeCommand(Shutdown{fault})));
}

void Rendezvous::warn(const std::string& text) {
  if (seconds_since(last_warning_) < kSecondsBetweenWarnings) return;
  last_warning_ = Clock::now();
  log::write(log::Level::kWarning, text);
}

void Rendezvous::turn_away(const Fault& fault) {
  closed_ = fault;
  const Clock::time_point start = Clock::now();
  const auto anyone_left = [&] {
    const auto told = std::distance(seen_.lower_bound(1), seen_.lower_bound(welcome_.layout.nodes));
    return told + 1 < welcome_.layout.nodes;
  };
  while (anyone_left() && seconds_since(start) < kSecondsToTurnAway) {
    std::vector<pollfd> interests;
    add_interests(interests);
    wait_for(interests, kHeartbeatInterval);
    poll({.on_conflict = [](const Fault&) {}});
  }
}

void Rendezvous::add_interests(std::vector<pollfd>& interests) const {
  interests.push_back({.fd = listener_.get(), .events = POLLIN});
  for (const PendingConnection& pending : pending_) interests.push_back(pending.channel.interest());
}

}  // namespace lockstep
