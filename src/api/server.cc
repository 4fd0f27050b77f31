#include "api/server.h"

#include <utility>

#include "api/http_server.h"
#include "api/routes.h"
#include "base/error.h"

namespace lockstep {

Server::Server(const std::string& host, int port)
    : http_(std::make_unique<HttpServer>(host, port)) {}

Server::~Server() {
  stop();
}

int Server::port() const {
  return http_->port();
}

std::string Server::url() const {
  return http_->url();
}

void Server::start(Engine& engine, ServedModel model, ServerOptions options) {
  LOCKSTEP_CHECK(!routes_);
  const HttpLimits limits{options.max_body_bytes, options.client_timeout};
  routes_ = std::make_unique<Routes>(engine, std::move(model), std::move(options));
  http_->start(*routes_, limits);
}

void Server::stop() {
  if (!routes_) return;
  routes_->front().close();
  http_->stop();
}

}  // namespace lockstep
