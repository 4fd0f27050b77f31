#include "comm/interface.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <memory>

#include "base/error.h"
#include "base/list.h"
#include "base/strings.h"

namespace lockstep::comm {
namespace {

// IPv4 addresses are compared in their mapped form, which is how a dual-stack socket reports them.
in6_addr mapped(in_addr address) {
  in6_addr result{};
  result.s6_addr[10] = result.s6_addr[11] = 0xff;
  std::memcpy(&result.s6_addr[12], &address, sizeof(address));
  return result;
}

in6_addr parse(const std::string& text) {
  in_addr v4{};
  if (inet_pton(AF_INET, text.c_str(), &v4) == 1) return mapped(v4);
  in6_addr v6{};
  if (inet_pton(AF_INET6, text.c_str(), &v6) == 1) return v6;
  fail_input("this node's address \"{}\" is not a numeric IPv4 or IPv6 address", text);
}

bool is_loopback(const in6_addr& address) {
  return IN6_IS_ADDR_LOOPBACK(&address) ||
         (IN6_IS_ADDR_V4MAPPED(&address) && address.s6_addr[12] == IN_LOOPBACKNET);
}

bool has_address(const ifaddrs& entry, const in6_addr& wanted) {
  if (entry.ifa_addr == nullptr) return false;
  in6_addr own{};
  if (entry.ifa_addr->sa_family == AF_INET) {
    own = mapped(reinterpret_cast<const sockaddr_in*>(entry.ifa_addr)->sin_addr);
  } else if (entry.ifa_addr->sa_family == AF_INET6) {
    own = reinterpret_cast<const sockaddr_in6*>(entry.ifa_addr)->sin6_addr;
  } else {
    return false;
  }
  return IN6_ARE_ADDR_EQUAL(&own, &wanted);
}

std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) fail_errno("listing the network interfaces");
  return {first, freeifaddrs};
}

std::string name_of(const ifaddrs& entry) {
  const std::string label = entry.ifa_name;  // A further address may be labelled "eth0:1".
  return label.substr(0, label.find(':'));
}

}  // namespace

NetworkInterface interface_with(const std::string& address) {
  const in6_addr wanted =
      address.empty() ? in6addr_loopback : parse(address.substr(0, address.find('%')));
  if (is_loopback(wanted)) return {.name = "lo", .loopback = true};

  const auto addresses = list_addresses();
  for (const ifaddrs* entry = addresses.get(); entry != nullptr; entry = entry->ifa_next) {
    if (!has_address(*entry, wanted)) continue;
    return {.name = name_of(*entry), .ipv6 = !IN6_IS_ADDR_V4MAPPED(&wanted)};
  }
  fail_input(
      "no network interface of this node has the address {}: give --dist-init-addr an address "
      "that the nodes reach each other by directly",
      address);
}

std::vector<NetworkInterface> all_interfaces() {
  std::vector<NetworkInterface> found = {interface_with("")};
  const auto addresses = list_addresses();
  for (const ifaddrs* entry = addresses.get(); entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    const sa_family_t family = entry->ifa_addr->sa_family;
    const bool known = std::ranges::count(found, name_of(*entry), &NetworkInterface::name) > 0;
    if (!known && (family == AF_INET || family == AF_INET6)) found.push_back({name_of(*entry)});
  }
  return found;
}

std::string with_one_rdma_port(const std::string& devices, const std::string& kept,
                               const std::vector<std::string>& rdma_ports) {
  std::vector<std::string> names;
  if (devices.starts_with('^')) {
    names.push_back(devices);
    std::ranges::remove_copy(rdma_ports, std::back_inserter(names), kept);
    return join(names, ",");
  }
  if (devices == "all") {
    for (const NetworkInterface& interface : all_interfaces()) names.push_back(interface.name);
  } else {
    for (const std::string_view name : split_words(devices, ",")) {
      const auto is_named = [&](const std::string& port) {
        return port == name || port.substr(0, port.find(':')) == name;
      };
      if (std::ranges::none_of(rdma_ports, is_named)) names.emplace_back(name);
    }
  }
  names.push_back(kept);
  return join(names, ",");
}

}  // namespace lockstep::comm
