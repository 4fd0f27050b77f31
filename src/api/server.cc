#include "api/server.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>
#include <utility>

#include "api/http_server.h"
#include "api/routes.h"
#include "api/worker_routes.h"
#include "base/error.h"

namespace lockstep {

class Server::Handler : public HttpHandler {
 public:
  std::optional<HttpResponse> screen(const HttpRequest& head) const override {
    constexpr std::array<std::string_view, 5> kEarlyPaths = {"/", "/health", "/health_generate",
                                                             "/cluster", "/metrics"};
    const Routes* routes = current;
    std::optional<HttpResponse> refusal = routes->screen(head);
    const bool is_early = early && routes == &*early;
    const bool needs_no_model =
        std::ranges::count(kEarlyPaths, head.path) > 0 || is_worker_route(head.path);
    if (refusal || !is_early || needs_no_model) return refusal;
    return error_response(503, "no cell has answered this router yet: /cluster says why");
  }

  std::string common_headers(const HttpRequest& head) const override {
    return current.load()->common_headers(head);
  }

  HttpAnswer handle(const HttpRequest& request, Wake wake) override {
    return current.load()->handle(request, std::move(wake));
  }

  std::optional<Routes> early;
  std::optional<Routes> full;
  std::atomic<Routes*> current = nullptr;
};

Server::Server(const std::string& host, int port)
    : handler_(std::make_unique<Handler>()), http_(std::make_unique<HttpServer>(host, port)) {}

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
  LOCKSTEP_CHECK(!handler_->full);
  const HttpLimits limits{options.max_body_bytes, options.client_timeout};
  handler_->current = &handler_->full.emplace(engine, std::move(model), std::move(options));
  if (!handler_->early) http_->start(*handler_, limits);
}

void Server::start_without_model(Engine& engine, ServerOptions options) {
  LOCKSTEP_CHECK(handler_->current == nullptr);
  const HttpLimits limits{options.max_body_bytes, options.client_timeout};
  handler_->current = &handler_->early.emplace(engine, ServedModel(), std::move(options));
  http_->start(*handler_, limits);
}

Front& Server::front() {
  return handler_->full.value().front();
}

void Server::stop() {
  Routes* routes = handler_->current;
  if (routes == nullptr) return;
  routes->front().close();
  http_->stop();
}

}  // namespace lockstep
