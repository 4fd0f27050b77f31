#include "api/routes.h"

#include <strings.h>

#include <algorithm>
#include <utility>

#include "api/completion_request.h"
#include "api/info.h"
#include "api/responses.h"
#include "api/status_page.h"
#include "base/log.h"

namespace lockstep {
namespace {

struct Call {
  const HttpRequest& request;
  Front& front;
  Wake wake;

  JsonDocument body() const { return {request.body, "the request body"}; }
};

template <CompletionRequest (*read)(const Field&, Front&)>
HttpAnswer generating(Call& call) {
  CompletionRequest request = read(call.body().root(), call.front);
  if (!call.front.constrain(request.sequences, call.request.may_take_long))
    return NeedsSlowWorker{};
  return start_completion(std::move(request), call.front, std::move(call.wake));
}

template <std::string (*convert)(const Field&, const Front&)>
HttpAnswer converting(Call& call) {
  return json_response(convert(call.body().root(), call.front));
}

template <std::string (*describe)(const Front&)>
HttpAnswer describing(Call& call) {
  return json_response(describe(call.front));
}

bool is_ready(const Front& front) {
  return !front.closed() && front.engine().state() == CellState::kReady;
}

HttpAnswer health(Call& call) {
  return HttpResponse{.status = is_ready(call.front) ? 200 : 503};
}

HttpAnswer health_generate(Call& call) {
  if (!is_ready(call.front)) return health(call);
  try {
    return start_health_probe(call.front, std::move(call.wake));
  } catch (const TooBusy&) {
    return health(call);  // A full queue is no reason to be restarted.
  }
}

HttpAnswer metrics(Call& call) {
  Front& front = call.front;
  if (front.options().cells) front.metrics().follow_cells(front.options().cells());
  return HttpResponse{.content_type = "text/plain; version=0.0.4; charset=utf-8",
                      .body = front.metrics().scrape(front.engine().status())};
}

HttpAnswer link(Call& call) {
  const auto& accept = call.front.options().accept_link;
  if (!accept) return error_response(404, "this server takes no router: name its cells instead");
  if (call.request.upgrade == kLinkProtocol) return Upgrade{kLinkProtocol, accept};
  HttpResponse response = error_response(426, "this route is for lockstep route");
  response.header = fmt::format("Upgrade: {}", kLinkProtocol);
  return response;
}

HttpAnswer abort_request(Call& call) {
  const JsonDocument body = call.body();
  const Field rid = body.root()["rid"];
  const bool all = body.root()["abort_all"].boolean().value_or(false);
  if (!all && rid.text().value_or("").empty()) {
    rid.reject("give the id of a request, or set abort_all to true");
  }
  call.front.abort(all ? std::nullopt : rid.text());
  return HttpResponse{};
}

HttpAnswer flush_cache(Call& call) {
  const LoadStatus load = call.front.engine().status().load;
  HttpResponse response{.content_type = "text/plain; charset=utf-8", .body = "Cache flushed.\n"};
  if (load.running + load.waiting == 0) {
    call.front.engine().flush_cache();
    return response;
  }
  response.status = 400;
  response.body = fmt::format(
      "The cache was not flushed: {} requests are running and {} are waiting. Retry when idle.\n",
      load.running, load.waiting);
  return response;
}

struct Route {
  std::string_view method;
  std::string_view path;
  HttpAnswer (*answer)(Call&);
};

constexpr Route kRoutes[] = {
    {"POST", "/v1/chat/completions", generating<read_chat_request>},
    {"POST", "/v1/completions", generating<read_completion_request>},
    {"POST", "/generate", generating<read_generate_request>},
    {"PUT", "/generate", generating<read_generate_request>},
    {"POST", "/abort_request", abort_request},
    {"GET", "/flush_cache", flush_cache},
    {"POST", "/flush_cache", flush_cache},
    {"POST", "/tokenize", converting<tokenize>},
    {"POST", "/detokenize", converting<detokenize>},
    {"GET", "/health", health},
    {"GET", "/health_generate", health_generate},
    {"GET", "/metrics", metrics},
    {"GET", "/cluster", describing<describe_cluster>},
    {"GET", "/v1/models", describing<list_models>},
    {"GET", "/get_model_info", describing<describe_model>},
    {"GET", "/model_info", describing<describe_model>},
    {"GET", "/get_server_info", describing<describe_server>},
    {"GET", "/server_info", describing<describe_server>},
    {"GET", "/tokenizer_info", describing<describe_tokenizer>},
    {"GET", kLinkPath, link},
    {"GET", "/", [](Call&) -> HttpAnswer { return status_page(); }},
};

HttpAnswer dispatch(Call& call) {
  const HttpRequest& request = call.request;
  std::string allowed;
  for (const Route& route : kRoutes) {
    if (route.path != request.path) continue;
    if (route.method == request.method) return route.answer(call);
    allowed += fmt::format("{}{}", allowed.empty() ? "" : ", ", route.method);
  }
  if (allowed.empty()) {
    return error_response(404, fmt::format("there is no route {}: an OpenAI client's base URL "
                                           "ends in /v1, and docs/api.md lists the other routes",
                                           request.path.substr(0, 200)));
  }
  HttpResponse response = error_response(
      405, fmt::format("{} does not take {}: use {}", request.path, request.method, allowed));
  response.header = "Allow: " + allowed;
  return response;
}

// The time that this takes says nothing of how much of the key was right.
bool bears_key(const std::string& authorization, std::string_view key) {
  constexpr std::string_view kScheme = "Bearer ";
  if (strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) != 0) return false;
  const std::string_view given = std::string_view(authorization).substr(kScheme.size());
  size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size(); ++i) {
    difference |= static_cast<uint8_t>(given[i] ^ key[i % key.size()]);
  }
  return difference == 0;
}

}  // namespace

Routes::Routes(Engine& engine, ServedModel model, ServerOptions options)
    : front_(engine, std::move(model), std::move(options)) {}

std::optional<HttpResponse> Routes::screen(const HttpRequest& head) const {
  const std::string& key = front_.options().api_key;
  const auto borne = [&](const std::string& any) { return bears_key(head.authorization, any); };
  if (key.empty() || head.path == "/health" || head.path == "/" || borne(key) ||
      std::ranges::any_of(front_.options().other_api_keys, borne)) {
    return std::nullopt;
  }
  return error_response(
      401, "the API key is missing or wrong: send the header \"Authorization: Bearer <key>\"");
}

HttpAnswer Routes::handle(const HttpRequest& request, Wake wake) {
  Call call{request, front_, std::move(wake)};
  try {
    return dispatch(call);
  } catch (const FieldError& error) {
    return error_response(400, error.what(), error.field());
  } catch (const Error& error) {
    return error_response(error.kind() == ErrorKind::kInput ? 400 : 503, error.what());
  } catch (const TooBusy& error) {
    return error_response(429, error.what());
  } catch (const std::exception& error) {
    log::error("{} failed: {}", request.path, error.what());
    return error_response(500, error.what());
  }
}

}  // namespace lockstep
