#pragma once

#include <memory>
#include <string>

#include "api/served_model.h"
#include "api/server_options.h"
#include "plan/engine.h"

namespace lockstep {

class HttpServer;
class Routes;

// The HTTP front of one cell.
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

  // Fails the requests that are still open, gives clients a moment to read their last replies,
  // and closes. Does nothing unless the server is running.
  void stop();

 private:
  std::unique_ptr<Routes> routes_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace lockstep
