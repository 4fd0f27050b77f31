#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/units.h"

namespace lockstep {

struct Endpoint {
  std::string host;  // A name or an address, without brackets.
  uint16_t port = 0;

  // From "host:port" or "[address]:port". Throws an input error otherwise.
  static Endpoint parse(std::string_view text);
  std::string text() const;
};

// The numeric addresses that `host` resolves to and that this machine can listen on.
std::vector<std::string> own_addresses(const std::string& host);
// Those by which other nodes can reach `host` here. It is empty for a name that means loopback on
// this machine alone, as Debian's own name does, and for the address of a NAT in front of it.
std::vector<std::string> published_addresses(const std::string& host);

// One socket for each numeric address; with a port of 0, each takes its own. A failure says whom
// they were for, and which flag chooses the port.
std::vector<UniqueFd> listen_on(const std::vector<std::string>& addresses, uint16_t port,
                                std::string_view whom = "the other nodes",
                                std::string_view flag = "--dist-init-addr");
// Listens on the published addresses of node 0, or on every interface if that leaves none.
std::vector<UniqueFd> listen_for_nodes(const Endpoint& leader);
// Invalid if nobody is waiting.
UniqueFd accept_from(const UniqueFd& listener);

// Tries each address of the host for up to `limit`. Throws a peer error with the last reason.
UniqueFd connect_to(const Endpoint& endpoint, Milliseconds limit);

// The address of this end of a connection.
std::string local_address(int socket);
uint16_t local_port(int socket);
std::string peer_address(int socket);
bool is_loopback(std::string_view numeric_address);
bool is_wildcard(std::string_view numeric_address);
// The address from which this machine would connect to a numeric one. Nothing is sent. Throws a
// peer error if there is no route.
std::string address_facing(const std::string& numeric_address);
std::string host_name();

}  // namespace lockstep
