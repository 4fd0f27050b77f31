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

// A value of UCX_NET_DEVICES that selects the same interfaces as `devices`, and of the node's
// `rdma_ports` only `kept`. Ports are named as in "mlx5_0:1".
std::string with_one_rdma_port(const std::string& devices, const std::string& kept,
                               const std::vector<std::string>& rdma_ports);

}  // namespace lockstep::comm
