#include "doctor/reach.h"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <thread>

#include "base/crypto.h"
#include "net/dialer.h"
#include "preflight/probe_process.h"
#include "preflight/text.h"

namespace lockstep::checkup {
namespace {

using preflight::Finding;

// Where a node's EchoServer listens, and the secret that it has made up for this check.
struct EchoAddress {
  std::string host;
  uint16_t port = 0;
  std::string secret;

  LOCKSTEP_WIRE_FIELDS(host, port, secret)
};

constexpr uint32_t kLargeBytes = 1 << 20;
constexpr Milliseconds kLongestWait{10'000};

// Sends back the hello of each connection, and then every message.
class EchoServer {
 public:
  explicit EchoServer(const std::string& host)
      : address_{host, 0, random_bytes(16)},
        acceptor_(LinkKind::kDoctorEcho, {.join_token = address_.secret}) {
    std::vector<UniqueFd> listeners = listen_on({host}, 0);
    address_.port = local_port(listeners.front().get());
    acceptor_.set_listeners(std::move(listeners));
    thread_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) serve();
    });
  }

  const EchoAddress& address() const { return address_; }

 private:
  void serve() {
    for (AcceptedConnection& connection : acceptor_.poll()) {
      Channel& channel = channels_.emplace_back(std::move(connection.channel));
      channel.set_message_limit(kLargeBytes);
      channel.send(connection.hello);
    }
    std::erase_if(channels_, [](const Channel& channel) { return channel.closed(); });
    std::vector<pollfd> interests;
    acceptor_.add_interests(interests);
    for (Channel& channel : channels_) {
      while (const auto message = channel.receive()) channel.send(*message);
      interests.push_back(channel.interest());
    }
    wait_for(interests, Milliseconds(20));
  }

  EchoAddress address_;
  Acceptor acceptor_;
  std::vector<Channel> channels_;
  std::jthread thread_;  // Last, so that it stops first.
};

// The handshake shows that small messages pass.
std::optional<Finding> call(int node, const EchoAddress& address, Milliseconds limit) {
  const std::string whom = fmt::format("node {} at {}", node, address.host);
  try {
    Channel channel = Dialer({.endpoint = {address.host, address.port},
                              .kind = LinkKind::kDoctorEcho,
                              .credentials = {.join_token = address.secret},
                              .connect_limit = limit,
                              .limit = 2 * limit,
                              .message_limit = kLargeBytes})
                          .wait()
                          .channel;
    const std::string large(kLargeBytes, '.');
    channel.send(large);
    if (preflight::next_message(channel, Clock::now() + limit) == large) return {};
    return preflight::failed(whom + " answers a small message, but not one of 1 MiB",
                             "Give both interfaces, and the switches between them, one MTU.");
  } catch (const Error& error) {
    return preflight::failed(fmt::format("{}: {}", whom, error.what()),
                             "Allow TCP between the nodes on every port of "
                             "net.ipv4.ip_local_port_range, and check the route.");
  }
}

// Separated by spaces. Throws if there is none.
std::string addresses_of(const std::string& name) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(name.c_str(), nullptr, &hints, &list); error != 0) {
    fail(ErrorKind::kSystem, "{}", gai_strerror(error));
  }
  std::string addresses;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    getnameinfo(entry->ai_addr, entry->ai_addrlen, text.data(), text.size(), nullptr, 0,
                NI_NUMERICHOST);
    addresses.append(text.data()).append(" ");
  }
  freeaddrinfo(list);
  return addresses;
}

}  // namespace

std::vector<FailedConnection> find_blockages(NodeRendezvous& meeting) {
  const EchoServer server(meeting.address());
  const std::map<int, EchoAddress> servers = meeting.exchange(server.address(), "opening a port");
  // A call has three waits, and all must fit into one step.
  const Milliseconds limit = std::min(kLongestWait, meeting.options().step_limit / 3);
  const int own = meeting.options().node;
  std::map<int, std::optional<Finding>> outcomes;
  {
    std::vector<std::jthread> calls;
    for (const auto& entry : servers) {
      if (entry.first == own) continue;
      std::optional<Finding>* outcome = &outcomes[entry.first];
      calls.emplace_back([=] { *outcome = call(entry.first, entry.second, limit); });
    }
  }
  std::vector<FailedConnection> seen;
  for (const auto& [node, outcome] : outcomes) {
    if (outcome) seen.push_back({own, node, *outcome});
  }
  std::vector<FailedConnection> all;
  for (const auto& [node, theirs] : meeting.exchange(seen, "calling the other nodes")) {
    all.insert(all.end(), theirs.begin(), theirs.end());
  }
  return all;
}

Finding check_leader_name(const NodeRendezvous& meeting) {
  const NodeRendezvous::Options& options = meeting.options();
  if (options.nodes == 1) return preflight::not_checked("there is only one node");
  const std::string& name = options.leader.host;
  const std::string fix = "Correct /etc/hosts or DNS, or give --dist-init-addr node 0's address.";
  std::vector<std::string> addresses;
  try {
    const Milliseconds limit = std::min(kLongestWait, options.step_limit);
    addresses = preflight::parts_of(
        preflight::run_isolated("the resolver", limit, [&] { return addresses_of(name); }), " ");
  } catch (const Error& error) {
    // Node 0 then listens on every address.
    return {options.node == 0 ? preflight::Status::kWarn : preflight::Status::kFail,
            fmt::format("{} does not resolve: {}", name, error.what()), fix};
  }
  const std::string list = preflight::distinct_list(addresses);
  const std::string detail = list == name ? name + " needs no resolving" : name + " is " + list;
  if (std::ranges::all_of(addresses, is_loopback) && !is_loopback(meeting.address())) {
    return preflight::warned(detail + ", and no other machine can be reached on loopback", fix);
  }
  return preflight::passed(detail);
}

}  // namespace lockstep::checkup
