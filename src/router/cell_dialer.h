#pragma once

#include "net/dialer.h"
#include "router/messages.h"

namespace lockstep::router {

// For a Dialer that opens a link to the cell whose HTTP port is `endpoint`.
DialOptions link_options(const Endpoint& endpoint, const Credentials& credentials,
                         const Hello& hello);

// From the cell's reply to the Hello. Throws an input error if the cell's build is not `build`.
CellDescription read_description(std::string_view reply, const std::string& build);

}  // namespace lockstep::router
