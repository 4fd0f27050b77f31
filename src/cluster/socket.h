#pragma once

#include <cstdint>
#include <string>
#include <string_view>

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

// Listens on the endpoint's address if it is one of this machine's, or "localhost". Any other
// name may resolve differently here than on the other nodes, so it listens on all addresses.
// A failure says whom it was for, and which flag chooses the port.
UniqueFd listen_on(const Endpoint& endpoint, std::string_view whom = "the other nodes",
                   std::string_view flag = "--dist-init-addr");
// Invalid if nobody is waiting.
UniqueFd accept_from(const UniqueFd& listener);

// Tries each address of the host for up to `limit`. Throws a peer error with the last reason.
UniqueFd connect_to(const Endpoint& endpoint, Milliseconds limit);

// The address of this end of a connection.
std::string local_address(int socket);
uint16_t local_port(int socket);
std::string peer_address(int socket);
bool is_loopback(std::string_view numeric_address);
std::string host_name();

}  // namespace lockstep
