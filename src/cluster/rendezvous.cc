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

void Rendezvous::poll(const Doorman& doorman) {
  if (!listener_.valid()) return;
  accept_strangers();
  strangers_.remove_if([&](Stranger& stranger) { return serve(stranger, doorman); });
}

void Rendezvous::accept_strangers() {
  // A flood must not keep the leader from the rest of its turn.
  for (size_t count = 0; count < kMostStrangers / 4; ++count) {
    UniqueFd socket = accept_from(listener_);
    if (!socket.valid()) return;
    if (strangers_.size() == kMostStrangers) {
      const auto mute = std::ranges::find(
          strangers_, false, [](const Stranger& any) { return any.hello.has_value(); });
      strangers_.erase(mute != strangers_.end() ? mute : strangers_.begin());
    }
    Stranger& stranger =
        strangers_.emplace_back(Stranger{Channel(std::move(socket)), make_nonce()});
    stranger.channel.set_message_limit(kMostHelloBytes);
    stranger.channel.send(wire::encode(Challenge{.nonce = stranger.nonce}));
  }
}

bool Rendezvous::serve(Stranger& stranger, const Doorman& doorman) {
  while (const std::optional<std::string> message = stranger.channel.receive()) {
    std::variant<Hello, Join> decoded;
    try {
      if (stranger.hello) {
        decoded = wire::decode<Join>(*message);
      } else {
        decoded = wire::decode<Hello>(*message);
      }
    } catch (const Error& error) {
      log::debug("dropped a connection to the leader's port: {}", error.what());
      return true;
    }
    if (stranger.hello) {
      admit(stranger, std::get<Join>(std::move(decoded)), doorman);
      return true;
    }
    if (greet(stranger, std::get<Hello>(std::move(decoded)), doorman)) return true;
  }
  return stranger.channel.closed() || seconds_since(stranger.arrived) > kSecondsToJoin;
}

bool Rendezvous::greet(Stranger& stranger, Hello hello, const Doorman& doorman) {
  if (hello.magic != kJoinMagic) return true;
  const auto turn_down = [&](const std::string& why) {
    const std::string text = fmt::format("node 0 has refused {}: {}", who_is(hello), why);
    warn(text);
    refuse(stranger, {ErrorKind::kInput, text});
    return true;
  };
  const JoinProof proof{membership_.token, stranger.nonce, hello.nonce};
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
    refuse(stranger, fault);
    doorman.on_conflict(fault);
    return true;
  }
  stranger.ticket = hello.ticket != 0 ? hello.ticket : hash_bytes(make_nonce()) | 1;
  welcome_.ticket = stranger.ticket;
  welcome_.proof = proof.by(JoinProof::Role::kLeader);
  stranger.channel.send(wire::encode(NodeCommand(welcome_)));
  stranger.channel.set_message_limit(kMostJoinBytes);
  stranger.hello = std::move(hello);
  return false;
}

void Rendezvous::admit(Stranger& stranger, Join join, const Doorman& doorman) {
  const Hello& hello = *stranger.hello;
  const std::optional<Fault> fault = closed_ ? closed_ : objection(hello, join, doorman);
  seen_.insert(hello.node);
  if (fault) {
    refuse(stranger, *fault);
    doorman.on_conflict(*fault);
    return;
  }
  tickets_[hello.node] = stranger.ticket;
  std::string address = local_address(stranger.channel.fd());
  doorman.admit({hello.node, std::move(address), std::move(join.info),
                 std::make_unique<RemoteNode>(std::move(stranger.channel))});
}

std::optional<Fault> Rendezvous::objection(const Hello& hello, const Join& join,
                                           const Doorman& doorman) const {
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
  if (hello.node > 0 && hello.node < nodes && (hello.ticket != 0 || doorman.vacant(hello.node))) {
    return {};
  }
  return Fault{ErrorKind::kInput,
               fmt::format("{} claims a --node-rank that is taken or out of range: give the {} "
                           "nodes the ranks 0 to {}, each once",
                           who, nodes, nodes - 1)};
}

void Rendezvous::refuse(Stranger& stranger, const Fault& fault) {
  stranger.channel.send(wire::encode(NodeCommand(Shutdown{fault})));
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
  for (const Stranger& stranger : strangers_) interests.push_back(stranger.channel.interest());
}

}  // namespace lockstep
