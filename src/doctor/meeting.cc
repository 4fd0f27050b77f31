#include "doctor/meeting.h"

#include "base/list.h"
#include "base/log.h"
#include "net/dialer.h"
#include "preflight/probe_process.h"

namespace lockstep::checkup {
namespace {

using preflight::failed;
using preflight::Finding;
using preflight::next_message;

constexpr uint32_t kMostShareBytes = 1 << 20;
constexpr Milliseconds kPause{100};
constexpr Milliseconds kNoticeInterval{1000};
constexpr int kNoticesPerLine = 10;
// On top of a step's limit, for ending the processes that ran into it.
constexpr Milliseconds kGrace{10'000};

// The handshake carries it, and node 0 replies with its reason to refuse the node, or with an empty
// message. Its form never changes, so that different versions can be told apart.
struct Hello {
  std::string version;
  int32_t node = 0;
  int32_t nodes = 0;
  std::string host;

  LOCKSTEP_WIRE_FIELDS(version, node, nodes, host)
};

// From node 0: either the outcome of an exchange, or a sign of life with a line for the log.
struct LeaderMessage {
  std::vector<NodeRendezvous::Share> shares;
  std::vector<Finding> troubles;
  std::string notice;

  LOCKSTEP_WIRE_FIELDS(shares, troubles, notice)
};

double seconds_of(Milliseconds time) {
  return static_cast<double>(time.count()) / 1000;
}

}  // namespace

NodeRendezvous::NodeRendezvous(Options options) : options_(std::move(options)) {
  if (options_.nodes == 1 || options_.node != 0) return;
  try {
    acceptor_.emplace(LinkKind::kDoctor, options_.credentials, listen_for_nodes(options_.leader));
  } catch (const Error& error) {
    troubles_.push_back(failed(error.what(), "ss -ltnp shows which process holds the port."));
  }
}

void NodeRendezvous::join() {
  if (options_.node != 0) find_leader();
  if (acceptor_) wait_for_followers();
  acceptor_.reset();
}

std::vector<int> NodeRendezvous::missing() const {
  std::vector<int> nodes;
  for (int node = 1; node < options_.nodes; ++node) {
    if (!peers_.contains(node)) nodes.push_back(node);
  }
  return nodes;
}

void NodeRendezvous::wait_for_followers() {
  const Clock::time_point start = Clock::now();
  while (arrivals_ < options_.nodes - 1 && Clock::now() - start < options_.join_limit) {
    announce_wait(missing(), "joining " + options_.leader.text());
    std::vector<pollfd> interests;
    acceptor_->add_interests(interests);
    wait_for(interests, kPause);
    for (AcceptedConnection& connection : acceptor_->poll()) {
      try {
        admit(connection);
      } catch (const Error& error) {
        log::debug("dropped a connection to the leader's port: {}", error.what());
      }
    }
  }
  if (missing().empty()) return;
  troubles_.push_back(failed(
      fmt::format("{} did not join in {:.0f} s", counted_list("node", missing()),
                  seconds_since(start)),
      fmt::format("Start each with its own --node-rank, let it reach {}, or raise --dist-timeout.",
                  options_.leader.text())));
}

void NodeRendezvous::admit(AcceptedConnection& connection) {
  const auto hello = wire::decode<Hello>(connection.hello);
  Channel& channel = connection.channel;
  std::string refusal;
  if (hello.version != options_.version) {
    refusal =
        fmt::format("it runs lockstep {}, and node 0 runs {}", hello.version, options_.version);
  } else if (hello.nodes != options_.nodes) {
    refusal = fmt::format("it has --nnodes {}, and node 0 has {}", hello.nodes, options_.nodes);
  } else if (hello.node < 1 || hello.node >= options_.nodes || peers_.contains(hello.node)) {
    refusal = fmt::format("--node-rank {} is taken", hello.node);
  }
  channel.send(refusal);
  ++arrivals_;
  if (!refusal.empty()) {
    troubles_.push_back(
        failed(fmt::format("node {} ({}) was turned away: {}", hello.node, hello.host, refusal),
               "Give all nodes one version and one --nnodes, and each its own --node-rank."));
    return;
  }
  log::info("node {} ({}) has joined", hello.node, hello.host);
  if (address_.empty() || is_loopback(address_)) {
    address_ = local_address(channel.fd());
  }
  channel.set_message_limit(kMostShareBytes);
  peers_.emplace(hello.node, std::move(channel));
}

void NodeRendezvous::find_leader() {
  const Clock::time_point deadline = Clock::now() + options_.join_limit;
  std::string reason;
  do {
    try {
      greet_leader(deadline);
      return;
    } catch (const Error& error) {
      reason = error.what();
      if (error.kind() == ErrorKind::kInput) {
        fail_input("cannot join node 0 at {}: {}", options_.leader.text(), reason);
      }
    }
    announce_wait({0}, fmt::format("listening on {} ({})", options_.leader.text(), reason));
    wait_for({}, kPause);
  } while (Clock::now() < deadline);
  troubles_.push_back(
      failed(fmt::format("node 0 was not reached at {} in {:g} s: {}", options_.leader.text(),
                         seconds_of(options_.join_limit), reason),
             "Start lockstep doctor there, check the address and the firewall, or raise "
             "--dist-timeout."));
}

void NodeRendezvous::greet_leader(Clock::time_point deadline) {
  const auto left = std::chrono::duration_cast<Milliseconds>(deadline - Clock::now());
  const Hello hello{options_.version, options_.node, options_.nodes, host_name()};
  DialedConnection connection =
      Dialer({.endpoint = options_.leader,
              .kind = LinkKind::kDoctor,
              .credentials = options_.credentials,
              .hello = wire::encode(hello),
              .connect_limit = std::min(options_.join_limit, Milliseconds(5000)),
              .limit = left + kNoticeInterval})
          .wait();
  if (!connection.reply.empty()) fail_input("it turned this node away: {}", connection.reply);
  address_ = local_address(connection.channel.fd());
  peers_.emplace(0, std::move(connection.channel));
}

std::vector<NodeRendezvous::Share> NodeRendezvous::exchange_bytes(const std::string& own,
                                                                  const std::string& step,
                                                                  Check check) {
  return options_.node == 0 ? collect(own, step, check) : contribute(own);
}

std::vector<NodeRendezvous::Share> NodeRendezvous::collect(const std::string& own,
                                                           const std::string& step, Check check) {
  const Milliseconds limit = options_.step_limit + kGrace;
  const Clock::time_point deadline = Clock::now() + limit;
  LeaderMessage bulletin{.shares = {{0, own}}};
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

std::vector<NodeRendezvous::Share> NodeRendezvous::contribute(const std::string& own) {
  if (!peers_.empty()) {
    Channel& leader = peers_.at(0);
    leader.send(own);
    const Milliseconds limit = options_.step_limit + kGrace;
    while (const std::optional<std::string> message = next_message(leader, Clock::now() + limit)) {
      LeaderMessage bulletin = wire::decode<LeaderMessage>(*message);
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
  return {{options_.node, own}};
}

void NodeRendezvous::announce_wait(const std::vector<int>& nodes, const std::string& step) {
  if (Clock::now() - last_notice_ < kNoticeInterval) return;
  last_notice_ = Clock::now();
  LeaderMessage bulletin;
  // The first notice of a wait may come at once, so the second is the one to log.
  if (notices_++ % kNoticesPerLine == 1) {
    bulletin.notice = fmt::format("waiting for {}: {}", counted_list("node", nodes), step);
    log::info("{}", bulletin.notice);
  }
  for (auto& [node, channel] : peers_) channel.send(wire::encode(bulletin));
}

}  // namespace lockstep::checkup
