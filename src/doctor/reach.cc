#include "doctor/reach.h"

#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <random>
#include <thread>

#include "preflight/child.h"
#include "preflight/text.h"

namespace lockstep::checkup {
namespace {

using preflight::Finding;

// Where a node answers, to callers that begin each message with the key.
struct Door {
  std::string address;
  uint16_t port = 0;
  std::string key;

  LOCKSTEP_WIRE_FIELDS(address, port, key)
};

constexpr uint32_t kLargeBytes = 1 << 20;
constexpr size_t kMostCallers = 1024;
constexpr Milliseconds kLongestWait{10'000};

class EchoServer {
 public:
  explicit EchoServer(const std::string& address) : listener_(listen_on({address, 0})) {
    sockaddr_in6 bound{};  // Both families keep the port in the same place.
    socklen_t size = sizeof(bound);
    getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&bound), &size);
    std::random_device random;
    door_ = {address, ntohs(bound.sin6_port), fmt::format("{:08x}{:08x}", random(), random())};
    thread_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) serve();
    });
  }

  const Door& door() const { return door_; }

 private:
  void serve() {
    if (UniqueFd socket = accept_from(listener_); socket.valid()) {
      if (callers_.size() == kMostCallers) callers_.erase(callers_.begin());
      callers_.emplace_back(std::move(socket)).set_message_limit(door_.key.size());
    }
    std::vector<pollfd> interests = {{.fd = listener_.get(), .events = POLLIN}};
    for (auto caller = callers_.begin(); caller != callers_.end();) {
      if (answer(*caller)) {
        interests.push_back((caller++)->interest());
      } else {
        caller = callers_.erase(caller);
      }
    }
    wait_for(interests, Milliseconds(20));
  }

  // Whether the caller may stay.
  bool answer(Channel& caller) const {
    while (const auto message = caller.receive()) {
      if (!message->starts_with(door_.key)) return false;
      caller.set_message_limit(kLargeBytes);
      caller.send(*message);
    }
    return !caller.closed();
  }

  UniqueFd listener_;
  Door door_;
  std::vector<Channel> callers_;
  std::jthread thread_;  // Last, so that it stops first.
};

bool echoes(Channel& channel, const std::string& message, Milliseconds limit) {
  channel.send(message);
  return preflight::next_message(channel, Clock::now() + limit) == message;
}

std::optional<Finding> call(int node, const Door& door, Milliseconds limit) {
  const std::string whom = fmt::format("node {} at {}", node, door.address);
  const std::string open_ports =
      "Allow TCP between the nodes on every port of net.ipv4.ip_local_port_range, and check the "
      "route.";
  try {
    Channel channel(connect_to({door.address, door.port}, limit));
    channel.set_message_limit(kLargeBytes);
    if (!echoes(channel, door.key, limit)) {
      return preflight::failed(whom + " takes a connection, but does not answer", open_ports);
    }
    std::string large = door.key;
    large.resize(kLargeBytes, '.');
    if (echoes(channel, large, limit)) return {};
    return preflight::failed(whom + " answers a small message, but not one of 1 MiB",
                             "Give both interfaces, and the switches between them, one MTU.");
  } catch (const Error& error) {
    return preflight::failed(fmt::format("{}: {}", whom, error.what()), open_ports);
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

std::vector<Blockage> find_blockages(Meeting& meeting) {
  const EchoServer server(meeting.address());
  const std::map<int, Door> doors = meeting.exchange(server.door(), "opening a port");
  // A call has three waits, and all must fit into one step.
  const Milliseconds limit = std::min(kLongestWait, meeting.terms().step_limit / 3);
  const int own = meeting.terms().node;
  std::map<int, std::optional<Finding>> outcomes;
  {
    std::vector<std::jthread> calls;
    for (const auto& entry : doors) {
      if (entry.first == own) continue;
      std::optional<Finding>* outcome = &outcomes[entry.first];
      calls.emplace_back([=] { *outcome = call(entry.first, entry.second, limit); });
    }
  }
  std::vector<Blockage> seen;
  for (const auto& [node, outcome] : outcomes) {
    if (outcome) seen.push_back({own, node, *outcome});
  }
  std::vector<Blockage> all;
  for (const auto& [node, theirs] : meeting.exchange(seen, "calling the other nodes")) {
    all.insert(all.end(), theirs.begin(), theirs.end());
  }
  return all;
}

Finding check_leader_name(const Meeting& meeting) {
  const Meeting::PrefillCellInfo& terms = meeting.terms();
  if (terms.nodes == 1) return preflight::not_checked("there is only one node");
  const std::string& name = terms.leader.host;
  const std::string fix = "Correct /etc/hosts or DNS, or give --dist-init-addr node 0's address.";
  std::vector<std::string> addresses;
  try {
    const Milliseconds limit = std::min(kLongestWait, terms.step_limit);
    addresses = preflight::parts_of(
        preflight::run_in_child("the resolver", limit, [&] { return addresses_of(name); }), " ");
  } catch (const Error& error) {
    // Node 0 then listens on every address.
    return {terms.node == 0 ? preflight::Status::kWarn : preflight::Status::kFail,
            fmt::format("{} does not resolve: {}", name, error.what()), fix};
  }
  const std::string list = preflight::distinct_list(addresses);
  const std::string detail = list == name ? name + " needs no resolving" : name + " is " + list;
  if (std::ranges::all_of(addresses, preflight::is_loopback) &&
      !preflight::is_loopback(meeting.address())) {
    return preflight::warned(detail + ", and no other machine can be reached on loopback", fix);
  }
  return preflight::passed(detail);
}

}  // namespace lockstep::checkup
