#pragma once

// Boost 1.74 uses std::exchange without including its header.
#include <utility>

#include <boost/asio/ip/tcp.hpp>
#include <unordered_set>

#include "api/http_server.h"
#include "api/http_workers.h"

// The connections of an HttpServer, from the first byte of a request to the last of its response.
namespace lockstep {

// For a response to end once the server stops, and for a client to read a refusal.
inline constexpr Milliseconds kHttpGrace{2000};

class HttpConnection;

// What all connections share. Only the sockets' thread touches it.
struct HttpConnections {
  HttpConnections(HttpHandler& request_handler, HttpLimits request_limits)
      : handler(request_handler), limits(request_limits) {}

  // Answers requests on `socket`, by its own executor, until either side closes it.
  void serve(boost::asio::ip::tcp::socket socket);

  // Closes the connections whose time is up.
  void sweep() const;

  HttpHandler& handler;
  HttpLimits limits;
  HttpWorkers workers;
  std::unordered_set<HttpConnection*> open;
  // Of the bodies that are being read or wait for a worker. Large ones cannot crowd out small ones.
  int64_t small_body_bytes = 0;
  int64_t large_body_bytes = 0;
  Clock::time_point stop_by = Clock::time_point::max();
};

}  // namespace lockstep
