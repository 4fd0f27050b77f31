#pragma once

#include <memory>
#include <string>

#include "api/served_model.h"
#include "api/server_options.h"
#include "plan/engine.h"

namespace lockstep {

class Front;
class HttpServer;

// The HTTP front of a cell or a router.
class Server {
 public:
  // Takes the port at once, so that a clash is found before any weight is read, but starts no
  // thread. `host` is a name or an IPv4 or IPv6 address; port 0 takes any free port.
  explicit Server(const std::string& host = "127.0.0.1", int port = 0);
  ~Server();  // Stops.

  int port() const;
  std::string url() const;  // As in "http://[::1]:30000".

  // Serves on threads of its own. `engine` need not be ready, and must live until stop() returns.
  void start(Engine& engine, ServedModel model, ServerOptions options);
  // May come before start(), while the model is not known: only the routes that tell of health
  // or manage cells answer, and the others give a 503.
  void start_without_model(Engine& engine, ServerOptions options);
  Front& front();  // After start().

  // Fails the requests that are still open, gives clients a moment to read their last replies,
  // and closes. Does nothing unless the server is running.
  void stop();

 private:
  class Handler;
  std::unique_ptr<Handler> handler_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace lockstep
