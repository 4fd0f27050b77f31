#include "doctor/meeting.h"

#include <list>

#include "base/list.h"
#include "base/log.h"
#include "cluster/join_token.h"
#include "preflight/child.h"
#include "preflight/text.h"

namespace lockstep::checkup {
namespace {

using preflight::failed;
using preflight::Finding;
using preflight::next_message;
using Role = JoinProof::Role;

constexpr uint64_t kMagic = 0x726f7463'6f64736cULL;  // "lsdoctor"
constexpr uint32_t kMostGreetingBytes = 4096;
constexpr uint32_t kMostShareBytes = 1 << 20;
constexpr size_t kMostStrangers = 256;
constexpr Milliseconds kPause{100};
constexpr Milliseconds kNoticeInterval{1000};
constexpr int kNoticesPerLine = 10;
// On top of a step's limit, for ending the processes that ran into it.
constexpr Milliseconds kGrace{10'000};

// Joining: Hello, Challenge, and the follower's proof. Their forms never change, so that different
// versions can be told apart.
struct Hello {
  uint64_t magic = kMagic;
  std::string version;
  int32_t node = 0;
  int32_t nodes = 0;
  std::string host;
  std::string nonce;

  LOCKSTEP_WIRE_FIELDS(magic, version, node, nodes, host, nonce)
};

struct Challenge {
  std::string nonce;

  LOCKSTEP_WIRE_FIELDS(nonce)
};

struct Verdict {
  std::string refusal;  // Empty to admit.
  std::string proof;

  LOCKSTEP_WIRE_FIELDS(refusal, proof)
};

// From node 0: either the outcome of an exchange, or a sign of life with a line for the log.
struct Bulletin {
  std::vector<Meeting::Share> shares;
  std::vector<Finding> troubles;
  std::string notice;

  LOCKSTEP_WIRE_FIELDS(shares, troubles, notice)
};

double seconds_of(Milliseconds time) {
  return static_cast<double>(time.count()) / 1000;
}

}  // namespace

struct Meeting::PendingConnection {
  Channel channel;
  std::optional<Hello> hello;
  std::string nonce;

  JoinProof proof(std::string_view token) const { return {token, nonce, hello->nonce}; }
};

Meeting::Meeting(PrefillCellInfo terms) : terms_(std::move(terms)) {
  if (terms_.nodes == 1 || terms_.node != 0) return;
  try {
    listener_ = listen_on(terms_.leader);
  } catch (const Error& error) {
    troubles_.push_back(failed(error.what(), "ss -ltnp shows which process holds the port."));
    return;
  }
  if (terms_.token.empty() && !preflight::is_loopback(local_address(listener_.get()))) {
    log::warning("anybody who can reach {} may join: set LOCKSTEP_JOIN_TOKEN on every node",
                 terms_.leader.text());
  }
}

void Meeting::join() {
  if (terms_.node != 0) find_leader();
  if (listener_.valid()) wait_for_followers();
  listener_ = {};
}

std::vector<int> Meeting::missing() const {
  std::vector<int> nodes;
  for (int node = 1; node < terms_.nodes; ++node) {
    if (!peers_.contains(node)) nodes.push_back(node);
  }
  return nodes;
}

void Meeting::wait_for_followers() {
  const Clock::time_point start = Clock::now();
  std::list<PendingConnection> strangers;
  while (arrivals_ < terms_.nodes - 1 && Clock::now() - start < terms_.join_limit) {
    announce_wait(missing(), "joining " + terms_.leader.text());
    std::vector<pollfd> interests = {{.fd = listener_.get(), .events = POLLIN}};
    for (const PendingConnection& pending : strangers)
      interests.push_back(pending.channel.interest());
    wait_for(interests, kPause);
    if (UniqueFd socket = accept_from(listener_); socket.valid()) {
      if (strangers.size() == kMostStrangers) strangers.pop_front();
      strangers.push_back({Channel(std::move(socket))});
      strangers.back().channel.set_message_limit(kMostGreetingBytes);
    }
    strangers.remove_if([&](PendingConnection& pending) { return !hear(pending); });
  }
  if (missing().empty()) return;
  troubles_.push_back(failed(
      fmt::format("{} did not join in {:.0f} s", counted_list("node", missing()),
                  seconds_since(start)),
      fmt::format("Start each with its own --node-rank, let it reach {}, or raise --dist-timeout.",
                  terms_.leader.text())));
}

// Whether there is more to hear from it.
bool Meeting::hear(PendingConnection& pending) {
  try {
    while (const std::optional<std::string> message = pending.channel.receive()) {
      if (!pending.hello) {
        pending.hello = wire::decode<Hello>(*message);
        if (pending.hello->magic != kMagic) return false;
        pending.nonce = make_nonce();
        pending.channel.send(wire::encode(Challenge{pending.nonce}));
      } else if (pending.proof(terms_.token).accepts(*message, Role::kFollower)) {
        admit(pending);
        return false;
      } else {
        log::warning("turned away a node whose LOCKSTEP_JOIN_TOKEN differs");
        pending.channel.send(wire::encode(
            Verdict{"its LOCKSTEP_JOIN_TOKEN differs from node 0's: give every node the same"}));
        return false;
      }
    }
    return !pending.channel.closed();
  } catch (const Error& error) {
    log::debug("dropped a connection to the leader's port: {}", error.what());
    return false;
  }
}

void Meeting::admit(PendingConnection& pending) {
  const Hello& hello = *pending.hello;
  Verdict verdict{.proof = pending.proof(terms_.token).by(Role::kLeader)};
  if (hello.version != terms_.version) {
    verdict.refusal =
        fmt::format("it runs lockstep {}, and node 0 runs {}", hello.version, terms_.version);
  } else if (hello.nodes != terms_.nodes) {
    verdict.refusal =
        fmt::format("it has --nnodes {}, and node 0 has {}", hello.nodes, terms_.nodes);
  } else if (hello.node < 1 || hello.node >= terms_.nodes || peers_.contains(hello.node)) {
    verdict.refusal = fmt::format("--node-rank {} is taken", hello.node);
  }
  pending.channel.send(wire::encode(verdict));
  ++arrivals_;
  if (!verdict.refusal.empty()) {
    troubles_.push_back(failed(
        fmt::format("node {} ({}) was turned away: {}", hello.node, hello.host, verdict.refusal),
        "Give all nodes one version and one --nnodes, and each its own --node-rank."));
    return;
  }
  log::info("node {} ({}) has joined", hello.node, hello.host);
  if (address_.empty() || preflight::is_loopback(address_)) {
    address_ = local_address(pending.channel.fd());
  }
  pending.channel.set_message_limit(kMostShareBytes);
  peers_.emplace(hello.node, std::move(pending.channel));
}

void Meeting::find_leader() {
  const Clock::time_point deadline = Clock::now() + terms_.join_limit;
  std::string reason;
  do {
    try {
      greet_leader(deadline);
      return;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kInput) throw;
      reason = error.what();
    }
    announce_wait({0}, fmt::format("listening on {} ({})", terms_.leader.text(), reason));
    wait_for({}, kPause);
  } while (Clock::now() < deadline);
  troubles_.push_back(
      failed(fmt::format("node 0 was not reached at {} in {:g} s: {}", terms_.leader.text(),
                         seconds_of(terms_.join_limit), reason),
             "Start lockstep doctor there, check the address and the firewall, or raise "
             "--dist-timeout."));
}

void Meeting::greet_leader(Clock::time_point deadline) {
  Channel channel(connect_to(terms_.leader, std::min(terms_.join_limit, Milliseconds(5000))));
  channel.set_message_limit(kMostGreetingBytes);
  const auto ask = [&](const std::string& question) {
    channel.send(question);
    std::optional<std::string> answer = next_message(channel, deadline + kNoticeInterval);
    if (!answer) fail(ErrorKind::kPeer, "what listens there does not answer as lockstep doctor");
    return *answer;
  };
  const Hello hello{kMagic, terms_.version, terms_.node, terms_.nodes, host_name(), make_nonce()};
  const auto challenge = wire::decode<Challenge>(ask(wire::encode(hello)));
  const JoinProof proof{terms_.token, challenge.nonce, hello.nonce};
  const auto verdict = wire::decode<Verdict>(ask(proof.by(Role::kFollower)));
  if (!verdict.refusal.empty()) fail_input("node 0 turned this node away: {}", verdict.refusal);
  if (!proof.accepts(verdict.proof, Role::kLeader)) {
    fail_input("{} does not hold this node's LOCKSTEP_JOIN_TOKEN: give every node the same",
               terms_.leader.text());
  }
  address_ = local_address(channel.fd());
  channel.set_message_limit(UINT32_MAX);
  peers_.emplace(0, std::move(channel));
}

std::vector<Meeting::Share> Meeting::exchange_bytes(const std::string& own, const std::string& step,
                                                    Check check) {
  return terms_.node == 0 ? collect(own, step, check) : contribute(own);
}

std::vector<Meeting::Share> Meeting::collect(const std::string& own, const std::string& step,
                                             Check check) {
  const Milliseconds limit = terms_.step_limit + kGrace;
  const Clock::time_point deadline = Clock::now() + limit;
  Bulletin bulletin{.shares = {{0, own}}};
  // Whether the node is done with, one way or the other.
  const auto settled = [&](int node) {
    Channel& channel = peers_.at(node);
    try {
      if (const std::optional<std::string> message = channel.receive()) {
        check(*message);
        bulletin.shares.push_back({node, *message});
        return true;
      }
      if (channel.closed()) fail(ErrorKind::kPeer, "its connection closed");
      if (Clock::now() < deadline) return false;
      fail(ErrorKind::kPeer, "it was silent for {:g} s", seconds_of(limit));
    } catch (const Error& error) {
      troubles_.push_back(
          failed(fmt::format("node {} was lost while {}: {}", node, step, error.what()),
                 "Read that node's own output."));
      peers_.erase(node);
      return true;
    }
  };
  std::vector<int> awaited;
  for (const auto& [node, channel] : peers_) awaited.push_back(node);
  for (std::erase_if(awaited, settled); !awaited.empty(); std::erase_if(awaited, settled)) {
    announce_wait(awaited, step);
    std::vector<pollfd> interests;
    for (const int node : awaited) interests.push_back(peers_.at(node).interest());
    wait_for(interests, kPause);
  }
  bulletin.troubles = troubles_;
  const std::string message = wire::encode(bulletin);
  for (auto& [node, channel] : peers_) channel.send(message);
  for (auto& [node, channel] : peers_) channel.flush(kNoticeInterval * 5);
  notices_ = 0;
  return bulletin.shares;
}

std::vector<Meeting::Share> Meeting::contribute(const std::string& own) {
  if (!peers_.empty()) {
    Channel& leader = peers_.at(0);
    leader.send(own);
    const Milliseconds limit = terms_.step_limit + kGrace;
    while (const std::optional<std::string> message = next_message(leader, Clock::now() + limit)) {
      Bulletin bulletin = wire::decode<Bulletin>(*message);
      if (!bulletin.notice.empty()) log::info("{}", bulletin.notice);
      if (bulletin.shares.empty()) continue;
      troubles_ = std::move(bulletin.troubles);
      return std::move(bulletin.shares);
    }
    troubles_.push_back(
        failed(leader.closed()
                   ? "node 0 was lost: its connection closed"
                   : fmt::format("node 0 was lost: it was silent for {:g} s", seconds_of(limit)),
               "Read that node's own output."));
    peers_.clear();
  }
  return {{terms_.node, own}};
}

void Meeting::announce_wait(const std::vector<int>& nodes, const std::string& step) {
  if (Clock::now() - last_notice_ < kNoticeInterval) return;
  last_notice_ = Clock::now();
  Bulletin bulletin;
  // The first notice of a wait may come at once, so the second is the one to log.
  if (notices_++ % kNoticesPerLine == 1) {
    bulletin.notice = fmt::format("waiting for {}: {}", counted_list("node", nodes), step);
    log::info("{}", bulletin.notice);
  }
  for (auto& [node, channel] : peers_) channel.send(wire::encode(bulletin));
}

}  // namespace lockstep::checkup
