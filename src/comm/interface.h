#pragma once

#include <string>
#include <vector>

namespace lockstep::comm {

struct NetworkInterface {
  std::string name;  // As in "eth0".
  bool ipv6 = false;
  bool loopback = false;
};

// The network interface that has this numeric address. An empty address, like any of loopback's,
// gives loopback over IPv4. Throws an input error if no interface has it.
NetworkInterface interface_with(const std::string& address);

// Loopback, then every other interface that is up and has an address.
std::vector<NetworkInterface> all_interfaces();

}  // namespace lockstep::comm
