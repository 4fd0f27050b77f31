#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "api/http.h"
#include "base/units.h"

namespace lockstep {

struct HttpLimits {
  int64_t max_body_bytes = 0;
  // For a request's head, for its body, and for any progress in reading a response.
  Milliseconds client_timeout{};
};

// HTTP/1.1 with one thread for every socket, and a few workers that run the handler.
class HttpServer {
 public:
  HttpServer(const std::string& host, int port);  // Binds and listens.
  ~HttpServer();                                  // Stops.

  int port() const;
  std::string url() const;

  // `handler` must live until stop() returns.
  void start(HttpHandler& handler, HttpLimits limits);

  // Gives the responses under way two seconds to end, then closes every socket.
  void stop();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace lockstep
