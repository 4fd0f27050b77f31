#pragma once

#include <string_view>

#include "api/http.h"
#include "api/server_options.h"

// The routes by which SGLang's router manages its workers, which are a router's cells of any role.
// A worker's id is its HOST:PORT. Call them only for a router.
namespace lockstep {

inline constexpr std::string_view kWorkerPath = "/workers/";

bool is_worker_route(std::string_view path);

// Whether the server has an admin key that no client holds. Without one its cells cannot be
// changed, since any client could then make it dial an address.
bool has_operator_key(const ServerOptions& options);

HttpResponse list_workers(const HttpRequest& request, const ServerOptions& options);
HttpResponse show_worker(const HttpRequest& request, const ServerOptions& options);
HttpResponse add_worker(const HttpRequest& request, const ServerOptions& options);
HttpResponse remove_worker(const HttpRequest& request, const ServerOptions& options);

// Its older routes.
HttpResponse list_worker_urls(const HttpRequest& request, const ServerOptions& options);
HttpResponse add_worker_by_query(const HttpRequest& request, const ServerOptions& options);
HttpResponse remove_worker_by_query(const HttpRequest& request, const ServerOptions& options);

}  // namespace lockstep
