#include "api/worker_routes.h"

#include <algorithm>
#include <array>

#include "api/field.h"
#include "api/json_writer.h"

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 3> kWorkerTypes = {"regular", "prefill", "decode"};
constexpr size_t kMostUrlBytes = 300;  // A host name has at most 253.

// A URL as well as an id.
std::string_view worker_id_of(std::string_view url) {
  constexpr std::string_view kScheme = "http://";
  return url.starts_with(kScheme) ? url.substr(kScheme.size()) : url;
}

std::string_view worker_type_of(const RoutedCell& cell) {
  return cell.role == "worker" ? kWorkerTypes[0] : cell.role;
}

void write_worker(JsonWriter& json, const RoutedCell& cell) {
  json.member("id", worker_id_of(cell.url));
  json.member("url", cell.url);
  json.member("worker_type", worker_type_of(cell));
  json.member("is_healthy", cell.state == name_of(CellState::kReady));
  json.member("load", cell.open_requests);
  json.member("state", cell.state);
  json.member("problem", unless_empty(cell.problem));
}

std::string worker_in_path(const HttpRequest& request) {
  return percent_decoded(request.path.substr(kWorkerPath.size()));
}

std::string worker_in_query(const HttpRequest& request) {
  if (auto urls = query_values(request, "url"); !urls.empty()) return std::move(urls[0]);
  throw FieldError("url", fmt::format("url is missing: use {}?url=http://HOST:PORT", request.path));
}

// `answer` makes the response from the cell's URL, if the change has been made.
HttpResponse change_workers(const CellChange& change, const ServerOptions& options,
                            HttpResponse (*answer)(const std::string& url)) {
  if (!has_operator_key(options)) {
    return error_response(
        403,
        "cells can be added and removed only if the router has an --admin-api-key that "
        "differs from every --api-key");
  }
  CellChangeOutcome outcome;
  try {
    if (change.url.size() > kMostUrlBytes) fail_input("url has over {} bytes", kMostUrlBytes);
    outcome = options.change_cells(change);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    throw FieldError("url", error.what());
  }
  if (outcome.refusal.empty()) return answer(outcome.url);
  return error_response(change.add_as ? 409 : 404, outcome.refusal, "url");
}

HttpResponse accepted(const std::string& url) {
  const std::string location = fmt::format("{}{}", kWorkerPath, worker_id_of(url));
  HttpResponse response = json_response(json_object([&](JsonWriter& json) {
    json.member("status", "accepted");
    json.member("worker_id", worker_id_of(url));
    json.member("url", url);
    json.member("location", location);
  }));
  response.status = 202;
  response.header = "Location: " + location;
  return response;
}

HttpResponse succeeded(std::string_view verb, const std::string& url) {
  return {.content_type = "text/plain; charset=utf-8",
          .body = fmt::format("Successfully {} worker: {}", verb, url)};
}

}  // namespace

bool is_worker_route(std::string_view path) {
  return path.starts_with("/workers") || path == "/list_workers" || path == "/add_worker" ||
         path == "/remove_worker";
}

bool has_operator_key(const ServerOptions& options) {
  const std::string& key = options.admin_api_key;
  return !key.empty() && key != options.api_key &&
         std::ranges::count(options.other_api_keys, key) == 0;
}

HttpResponse list_workers(const HttpRequest&, const ServerOptions& options) {
  const std::vector<RoutedCell> cells = options.cells();
  return json_response(json_object([&](JsonWriter& json) {
    json.list("workers", [&] {
      for (const RoutedCell& cell : cells) json.object([&] { write_worker(json, cell); });
    });
    json.member("total", cells.size());
    json.object("stats", [&] {
      for (const std::string_view type : kWorkerTypes) {
        json.member(fmt::format("{}_count", type), std::ranges::count(cells, type, worker_type_of));
      }
    });
  }));
}

HttpResponse show_worker(const HttpRequest& request, const ServerOptions& options) {
  const std::string wanted = worker_in_path(request);
  for (const RoutedCell& cell : options.cells()) {
    if (worker_id_of(cell.url) != worker_id_of(wanted)) continue;
    return json_response(json_object([&](JsonWriter& json) { write_worker(json, cell); }));
  }
  return error_response(404, fmt::format("there is no worker '{:.300}': see /workers", wanted));
}

HttpResponse add_worker(const HttpRequest& request, const ServerOptions& options) {
  const JsonDocument document(request.body, "the request body", JsonBudget(JsonBudget::kChatBytes));
  const Field body = document.root();
  const std::optional<std::string_view> url = body["url"].text();
  if (!url) body["url"].reject("give the cell's http://HOST:PORT");
  if (body["api_key"].asks_for_something()) {
    throw FieldError("api_key",
                     "api_key is not taken: all cells share the router's --worker-api-key");
  }
  const Field type = body["worker_type"];
  const auto* known = std::ranges::find(kWorkerTypes, type.text().value_or(kWorkerTypes[0]));
  if (known == kWorkerTypes.end()) type.reject("it must be regular, prefill or decode");
  const auto role = static_cast<CellRole>(known - kWorkerTypes.begin());
  return change_workers({std::string(*url), role}, options, accepted);
}

HttpResponse remove_worker(const HttpRequest& request, const ServerOptions& options) {
  return change_workers({worker_in_path(request)}, options, accepted);
}

HttpResponse list_worker_urls(const HttpRequest&, const ServerOptions& options) {
  return json_response(json_object([&](JsonWriter& json) {
    json.list("urls", [&] {
      for (const RoutedCell& cell : options.cells()) json.value(cell.url);
    });
  }));
}

HttpResponse add_worker_by_query(const HttpRequest& request, const ServerOptions& options) {
  return change_workers({worker_in_query(request), CellRole::kWhole}, options,
                        [](const std::string& url) { return succeeded("added", url); });
}

HttpResponse remove_worker_by_query(const HttpRequest& request, const ServerOptions& options) {
  return change_workers({worker_in_query(request)}, options,
                        [](const std::string& url) { return succeeded("removed", url); });
}

}  // namespace lockstep
