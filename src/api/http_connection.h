#pragma once

// Boost 1.74 uses std::exchange without including its header.
#include <utility>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/thread_pool.hpp>
#include <unordered_set>

#include "api/http_server.h"

// The connections of an HttpServer, from the first byte of a request to the last of its response.
namespace lockstep {

// For a response to end once the server stops, and for a client to read a refusal.
inline constexpr Milliseconds kHttpGrace{2000};

class HttpConnection;

// What all connections share. Only the sockets' thread touches it.
struct HttpConnections {
  static constexpr size_t kWorkersPerPool = 3;

  HttpConnections(HttpHandler& request_handler, HttpLimits request_limits)
      : handler(request_handler), limits(request_limits) {}

  // Answers requests on `socket`, by its own executor, until either side closes it.
  void serve(boost::asio::ip::tcp::socket socket);

  // Closes the connections whose time is up.
  void sweep() const;

  HttpHandler& handler;
  HttpLimits limits;
  // Several pools, so that no small request queues behind large or slow ones.
  boost::asio::thread_pool quick_workers{kWorkersPerPool};
  boost::asio::thread_pool bulk_workers{kWorkersPerPool};
  boost::asio::thread_pool slow_workers{kWorkersPerPool};
  std::unordered_set<HttpConnection*> open;
  int64_t bulk_bytes = 0;  // Of large bodies that are being read or wait for a worker.
  Clock::time_point stop_by = Clock::time_point::max();
};

}  // namespace lockstep
