#include "net/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <memory>

#include "base/channel.h"
#include "base/error.h"
#include "base/list.h"
#include "base/log.h"

namespace lockstep {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Null if the host does not resolve.
Addresses resolve(const std::string& host, uint16_t port, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list) != 0) list = nullptr;
  return {list, freeaddrinfo};
}

void set_option(const UniqueFd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

UniqueFd open_socket(const addrinfo& address, int type = SOCK_STREAM) {
  return UniqueFd(socket(address.ai_family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// Invalid, with errno set, if that fails.
UniqueFd try_listen(const addrinfo& address) {
  UniqueFd socket = open_socket(address);
  if (!socket.valid()) return {};
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.ai_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(socket.get(), address.ai_addr, address.ai_addrlen) != 0) return {};
  return listen(socket.get(), SOMAXCONN) == 0 ? std::move(socket) : UniqueFd();
}

// 0, or the errno of the failure.
int try_connect(const UniqueFd& socket, const addrinfo& address, Milliseconds limit) {
  if (connect(socket.get(), address.ai_addr, address.ai_addrlen) == 0) return 0;
  if (errno != EINPROGRESS) return errno;
  pollfd writable{.fd = socket.get(), .events = POLLOUT};
  wait_for({&writable, 1}, limit);
  if (writable.revents == 0) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof(error);
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

Endpoint end_of(int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage address{};
  socklen_t size = sizeof(address);
  std::array<char, NI_MAXHOST> text{};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (ask(socket, generic, &size) != 0 ||
      getnameinfo(generic, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    fail_errno("cannot find a connection's address");
  }
  // A listener on all addresses sees IPv4 peers as mapped IPv6 ones.
  constexpr std::string_view kMapped = "::ffff:";
  const std::string_view found = text.data();
  // The port lies at the same offset in both families.
  return {std::string(found.starts_with(kMapped) ? found.substr(kMapped.size()) : found),
          ntohs(reinterpret_cast<const sockaddr_in*>(&address)->sin_port)};
}

}  // namespace

Endpoint Endpoint::parse(std::string_view text) {
  const std::string_view whole = text;
  if (text.starts_with("tcp://")) text.remove_prefix(6);
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  Endpoint endpoint{.host = std::string(host)};
  const char* end = text.data() + text.size();
  const bool well_formed = colon != std::string_view::npos && !host.empty() &&
                           (bracketed || host.find(':') == std::string_view::npos) &&
                           std::from_chars(text.data() + colon + 1, end, endpoint.port).ptr == end;
  if (!well_formed || endpoint.port == 0) {
    fail_input(
        "'{}' is not an address: write HOST:PORT, or [ADDRESS]:PORT for IPv6, "
        "with a port from 1 to 65535",
        whole);
  }
  return endpoint;
}

std::string Endpoint::text() const {
  const bool ipv6 = host.find(':') != std::string::npos;
  return ipv6 ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port);
}

std::vector<std::string> own_addresses(const std::string& host) {
  std::vector<std::string> own;
  const Addresses addresses = resolve(host, 0, 0);
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    const UniqueFd probe = open_socket(*address, SOCK_DGRAM);
    if (bind(probe.get(), address->ai_addr, address->ai_addrlen) != 0) continue;
    std::string text = local_address(probe.get());
    if (std::ranges::count(own, text) == 0) own.push_back(std::move(text));
  }
  return own;
}

std::vector<std::string> published_addresses(const std::string& host) {
  std::vector<std::string> own = own_addresses(host);
  const bool meant = host == "localhost" || is_loopback(host);
  if (!meant && std::ranges::all_of(own, is_loopback)) own.clear();
  return own;
}

std::vector<UniqueFd> listen_on(const std::vector<std::string>& addresses, uint16_t port,
                                std::string_view whom, std::string_view flag) {
  std::vector<UniqueFd> listeners;
  for (const std::string& host : addresses) {
    const Addresses address = resolve(host, port, AI_NUMERICHOST);
    if (address && listeners.emplace_back(try_listen(*address)).valid()) continue;
    fail_errno(fmt::format("cannot listen for {} on {} (choose another port in {})", whom,
                           Endpoint{host, port}.text(), flag));
  }
  return listeners;
}

std::vector<UniqueFd> listen_for_nodes(const Endpoint& leader) {
  std::vector<std::string> addresses = published_addresses(leader.host);
  if (addresses.empty()) addresses = {own_addresses("::").empty() ? "0.0.0.0" : "::"};
  if (is_wildcard(addresses.front())) {
    log::info("{} names no interface here, so port {} is open on all until the nodes have joined",
              leader.host, leader.port);
  } else if (addresses.front() != leader.host && !std::ranges::all_of(addresses, is_loopback)) {
    log::info(
        "{} is {} here, and port {} is open only there: if the other nodes resolve it otherwise, "
        "give this node 0.0.0.0 in its place",
        leader.host, join(addresses, " and "), leader.port);
  }
  return listen_on(addresses, leader.port);
}

UniqueFd accept_from(const UniqueFd& listener) {
  UniqueFd socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (socket.valid()) set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

UniqueFd connect_to(const Endpoint& endpoint, Milliseconds limit) {
  const Addresses addresses = resolve(endpoint.host, endpoint.port, 0);
  if (!addresses) fail(ErrorKind::kPeer, "the name {} does not resolve", endpoint.host);
  int error = 0;
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    UniqueFd socket = open_socket(*address);
    error = socket.valid() ? try_connect(socket, *address, limit) : errno;
    if (error == 0) {
      set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
      return socket;
    }
  }
  errno = error;
  fail_errno("cannot connect", ErrorKind::kPeer);
}

std::string local_address(int socket) {
  return end_of(socket, getsockname).host;
}

uint16_t local_port(int socket) {
  return end_of(socket, getsockname).port;
}

std::string peer_address(int socket) {
  return end_of(socket, getpeername).host;
}

bool is_loopback(std::string_view numeric_address) {
  return numeric_address.starts_with("127.") || numeric_address == "::1";
}

bool is_wildcard(std::string_view numeric_address) {
  return numeric_address == "0.0.0.0" || numeric_address == "::";
}

std::string address_facing(const std::string& numeric_address) {
  constexpr uint16_t kAnyPort = 9;  // Connecting a datagram socket only chooses its route.
  const Addresses address = resolve(numeric_address, kAnyPort, AI_NUMERICHOST);
  if (!address) fail(ErrorKind::kPeer, "'{}' is not a numeric address", numeric_address);
  const UniqueFd probe = open_socket(*address, SOCK_DGRAM);
  if (connect(probe.get(), address->ai_addr, address->ai_addrlen) != 0) {
    fail_errno("cannot connect", ErrorKind::kPeer);
  }
  return local_address(probe.get());
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace lockstep
