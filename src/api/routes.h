#pragma once

#include <optional>
#include <string>

#include "api/front.h"
#include "api/http.h"

namespace lockstep {

// Checks who is calling, finds a request's route, and turns what that throws into a status.
class Routes : public HttpHandler {
 public:
  Routes(Engine& engine, ServedModel model, ServerOptions options);

  Front& front() { return front_; }

  std::optional<HttpResponse> screen(const HttpRequest& head) const override;
  std::string common_headers(const HttpRequest& head) const override;
  HttpAnswer handle(const HttpRequest& request, Wake wake) override;

 private:
  Front front_;
};

}  // namespace lockstep
