#include "cluster/rendezvous.h"

#include <algorithm>

#include "base/list.h"

namespace lockstep {
namespace {

constexpr uint32_t kMostJoinBytes = 1 << 20;
constexpr size_t kMostStrangers = 256;
constexpr double kSecondsBetweenNotices = 10;

std::optional<Join> read_join(const std::string& message) {
  try {
    Join join = wire::decode<Join>(message);
    if (join.magic == kJoinMagic) return join;
  } catch (const Error& error) {
    log::debug("dropped a connection to the leader's port: {}", error.what());
  }
  return {};
}

}  // namespace

Rendezvous::Rendezvous(const Membership& membership, int nodes)
    : membership_(membership), nodes_(nodes) {
  for (int node = 1; node < nodes; ++node) missing_.push_back(node);
  if (nodes > 1) listener_ = listen_on(membership.leader.value());
}

void Rendezvous::poll(const Admit& admit) {
  if (complete()) return;
  for (UniqueFd socket; (socket = accept_from(listener_)).valid();) {
    if (strangers_.size() == kMostStrangers) strangers_.erase(strangers_.begin());
    strangers_.emplace_back(std::move(socket)).set_message_limit(kMostJoinBytes);
  }
  for (auto channel = strangers_.begin(); channel != strangers_.end();) {
    const std::optional<std::string> message = channel->receive();
    const bool finished = message || channel->closed();
    if (message) greet(*channel, *message, admit);
    channel = finished ? strangers_.erase(channel) : channel + 1;
  }
  if (complete()) return;

  const std::string missing = counted_list("node", missing_);
  if (Clock::now() - start_ > membership_.join_timeout) {
    fail(ErrorKind::kPeer,
         "{} did not join within {:.0f} s: start each with its --node-rank and with "
         "--dist-init-addr {}, or raise --dist-timeout",
         missing, seconds_since(start_), membership_.leader->text());
  }
  if (seconds_since(last_notice_) >= kSecondsBetweenNotices) {
    last_notice_ = Clock::now();
    log::info("waiting on {} for {}", membership_.leader->text(), missing);
  }
}

void Rendezvous::greet(Channel& channel, const std::string& message, const Admit& admit) {
  const std::optional<Join> join = read_join(message);
  if (!join) return;
  address_ = local_address(channel.fd());
  channel.set_message_limit(UINT32_MAX);
  auto link = std::make_unique<RemoteNode>(std::move(channel));
  try {
    check(*join);
  } catch (const Error& error) {
    link->send(Shutdown{Fault{error.kind(), error.what()}});
    throw;
  }
  std::erase(missing_, join->node);
  log::info("node {} ({}) has joined", join->node, join->host);
  admit(join->node, join->host, std::move(link));
}

void Rendezvous::check(const Join& join) const {
  const std::string who = fmt::format("node {} ({})", join.node, join.host);
  if (!join.failure.empty()) fail_input("{} cannot start: {}", who, join.failure);
  const std::vector<Fact>& ours = membership_.facts;
  for (const Fact& fact : join.facts) {
    const auto same = std::find_if(ours.begin(), ours.end(),
                                   [&](const Fact& our) { return our.name == fact.name; });
    if (same == ours.end() || same->value != fact.value) {
      fail_input("the nodes disagree on {}: it is {} on node 0 and {} on {}; make them the same",
                 fact.name, same == ours.end() ? "not set" : same->value, fact.value, who);
    }
  }
  if (std::find(missing_.begin(), missing_.end(), join.node) == missing_.end()) {
    fail_input(
        "{} claims a --node-rank that is taken or out of range: give the {} nodes the "
        "ranks 0 to {}, each once",
        who, nodes_, nodes_ - 1);
  }
}

void Rendezvous::add_interests(std::vector<pollfd>& interests) const {
  if (complete()) return;
  interests.push_back({.fd = listener_.get(), .events = POLLIN});
  for (const Channel& channel : strangers_) interests.push_back(channel.interest());
}

}  // namespace lockstep
