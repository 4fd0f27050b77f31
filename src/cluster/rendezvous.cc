#include "cluster/rendezvous.h"

#include <array>

#include "base/crypto.h"
#include "cluster/facts.h"

namespace lockstep {
namespace {

constexpr uint32_t kMostJoinBytes = 1 << 20;
constexpr size_t kMostJoining = 1024;
constexpr size_t kRejoinTicketBytes = 16;
constexpr double kSecondsToJoin = 60;  // It includes the node's checks of itself.
constexpr double kSecondsToTurnAway = 5;

std::string who_is(const Hello& hello) {
  return fmt::format("node {} ({})", hello.node, hello.host);
}

}  // namespace

Rendezvous::Rendezvous(const Membership& membership, const CellSpec& cell)
    : membership_(membership),
      welcome_{.layout = cell.layout, .policy = cell.policy},
      acceptor_(LinkKind::kNode, membership.credentials) {
  if (cell.layout.nodes == 1) return;
  const Endpoint& leader = membership.leader.value();
  std::vector<UniqueFd> listeners = listen_for_nodes(leader);
  const std::string address = local_address(listeners.front().get());
  acceptor_.set_listeners(std::move(listeners));
  on_every_interface_ = is_wildcard(address);
  if (membership.credentials.required() == SecretKind::kNone && !is_loopback(address)) {
    log::warning(
        "anyone who can reach port {} may take the place of a node that is missing: give every "
        "node the same LOCKSTEP_JOIN_TOKEN or --api-key",
        leader.port);
  }
}

void Rendezvous::poll(const Callbacks& callbacks) {
  for (AcceptedConnection& connection : acceptor_.poll()) {
    try {
      on_hello(std::move(connection.channel), wire::decode<Hello>(connection.hello), callbacks);
    } catch (const Error& error) {
      log::debug("dropped a connection to the leader's port: {}", error.what());
    }
  }
  joining_.remove_if([&](JoiningNode& joining) { return await_join(joining, callbacks); });
  if (has_formed() && std::exchange(on_every_interface_, false)) {
    acceptor_.set_listeners({});  // First, since they hold the port on these addresses too.
    acceptor_.set_listeners(
        listen_on({reached_at_.begin(), reached_at_.end()}, membership_.leader.value().port));
  }
}

void Rendezvous::on_hello(Channel channel, Hello hello, const Callbacks& callbacks) {
  const bool rejoins = !hello.rejoin_ticket.empty();
  const auto held = rejoin_tickets_.find(hello.node);
  if (rejoins &&
      (held == rejoin_tickets_.end() || !same_secret(held->second, hello.rejoin_ticket))) {
    // That is no conflict among this run's nodes, so the cell goes on waiting.
    const std::string text = fmt::format(
        "node 0 has refused {}: it is left over from an earlier run, or has been replaced",
        who_is(hello));
    log::write(log::Level::kWarning, text);
    return channel.send(wire::encode(NodeCommand(Shutdown{Fault{ErrorKind::kInput, text}})));
  }
  if (const std::optional<Fault> fault = objection_to(hello, callbacks)) {
    return refuse(channel, hello.node, *fault, callbacks);
  }
  if (hello.download) callbacks.on_download(hello.node, hello.host, *hello.download);
  if (hello.download || (own_download_ && !hello.cannot_start)) {
    const DownloadStatus own = own_download_.value_or(DownloadStatus{.ended = true});
    return channel.send(wire::encode(NodeCommand(own)));
  }
  welcome_.rejoin_ticket = rejoins ? hello.rejoin_ticket : random_bytes(kRejoinTicketBytes);
  channel.send(wire::encode(NodeCommand(welcome_)));
  channel.set_message_limit(kMostJoinBytes);
  if (joining_.size() == kMostJoining) joining_.pop_front();
  joining_.push_back({std::move(channel), std::move(hello), welcome_.rejoin_ticket});
}

std::optional<Fault> Rendezvous::objection_to(const Hello& hello,
                                              const Callbacks& callbacks) const {
  if (failure_) return failure_;
  const int nodes = welcome_.layout.nodes;
  const auto held = rejoin_tickets_.find(hello.node);
  // A node that holds its place's ticket has given up its old connection.
  const bool owns_place =
      held != rejoin_tickets_.end() && same_secret(held->second, hello.rejoin_ticket);
  if (hello.node < 1 || hello.node >= nodes || !(owns_place || callbacks.vacant(hello.node))) {
    return Fault{ErrorKind::kInput,
                 fmt::format("{} claims a --node-rank that is taken or out of range: give the {} "
                             "nodes the ranks 0 to {}, each once",
                             who_is(hello), nodes, nodes - 1)};
  }
  // Another build could not read the Welcome.
  const std::array builds = {NamedSetting{"the build of lockstep", membership_.build},
                             NamedSetting{"the build of lockstep", hello.build}};
  auto conflict = find_conflict({&builds[0], 1}, {&builds[1], 1}, who_is(hello));
  return conflict ? std::optional(Fault{ErrorKind::kInput, std::move(*conflict)}) : std::nullopt;
}

bool Rendezvous::await_join(JoiningNode& joining, const Callbacks& callbacks) {
  Channel& channel = joining.channel;
  const std::optional<std::string> message = channel.receive();
  if (!message) return channel.closed() || seconds_since(joining.welcomed) > kSecondsToJoin;
  Join join;
  try {
    join = wire::decode<Join>(*message);
  } catch (const Error& error) {
    log::debug("dropped a connection to the leader's port: {}", error.what());
    return true;
  }
  const int node = joining.hello.node;
  if (const std::optional<Fault> fault = objection_to(joining.hello, join, callbacks)) {
    refuse(channel, node, *fault, callbacks);
    return true;
  }
  seen_.insert(node);
  rejoin_tickets_[node] = joining.rejoin_ticket;
  std::string address = local_address(channel.fd());
  reached_at_.insert(address);
  callbacks.admit({node, std::move(address), std::move(join.info),
                   std::make_unique<RemoteNode>(std::move(channel))});
  return true;
}

std::optional<Fault> Rendezvous::objection_to(const Hello& hello, const Join& join,
                                              const Callbacks& callbacks) const {
  // Another node may have taken the place since the Welcome.
  if (std::optional<Fault> fault = objection_to(hello, callbacks)) return fault;
  if (join.failure) {
    return Fault{join.failure->kind,
                 fmt::format("{} cannot start: {}", who_is(hello), join.failure->message)};
  }
  auto conflict = find_conflict(membership_.facts, join.facts, who_is(hello));
  return conflict ? std::optional(Fault{ErrorKind::kInput, std::move(*conflict)}) : std::nullopt;
}

void Rendezvous::refuse(Channel& channel, int node, const Fault& fault,
                        const Callbacks& callbacks) {
  if (node > 0 && node < welcome_.layout.nodes) seen_.insert(node);
  channel.send(wire::encode(NodeCommand(Shutdown{fault})));
  callbacks.on_conflict(fault);
}

void Rendezvous::turn_away(const Fault& fault) {
  failure_ = fault;
  const Clock::time_point start = Clock::now();
  while (std::ssize(seen_) + 1 < welcome_.layout.nodes &&
         seconds_since(start) < kSecondsToTurnAway) {
    std::vector<pollfd> interests;
    add_interests(interests);
    wait_for(interests, kHeartbeatInterval);
    poll({.on_conflict = [](const Fault&) {}});
  }
}

void Rendezvous::add_interests(std::vector<pollfd>& interests) const {
  acceptor_.add_interests(interests);
  for (const JoiningNode& joining : joining_) interests.push_back(joining.channel.interest());
}

}  // namespace lockstep
