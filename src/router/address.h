#pragma once

#include <string>
#include <string_view>

#include "net/socket.h"
#include "plan/layout.h"

namespace lockstep::router {

// A cell's HTTP port, and what the operator says that the cell is.
struct CellAddress {
  Endpoint endpoint;
  CellRole role = CellRole::kWhole;

  std::string url() const { return "http://" + endpoint.text(); }
};

// From "http://HOST:PORT" or "HOST:PORT"; the port may be 0. Throws an input error that names
// `source` otherwise.
Endpoint parse_url(std::string_view url, std::string_view source);

// The same, for a cell that is to be dialled, whose port cannot be 0.
Endpoint parse_cell_url(std::string_view url, std::string_view source);

// "worker", "prefill" or "decode".
const char* name_of_role(CellRole role);

}  // namespace lockstep::router
