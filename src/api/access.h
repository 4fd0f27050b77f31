#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "api/http.h"
#include "api/server_options.h"

// Who may call which route: API keys, and the origins of web pages.
namespace lockstep {

enum class AccessLevel : uint8_t {
  kPublic,
  kClient,  // Needs an API key, if the server has one.
  kAdmin,   // Affects other clients. Needs the admin key if there is one; otherwise as kClient.
};

// The 401 or 403 for a request that may not go on, or the answer to a CORS preflight.
std::optional<HttpResponse> check_access(const HttpRequest& head, AccessLevel level,
                                         const ServerOptions& options);

// The headers that let a page of an allowed origin read the response, each ending in CRLF.
std::string cors_headers(const HttpRequest& head, const ServerOptions& options);

}  // namespace lockstep
