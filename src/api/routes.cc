#include "api/routes.h"

#include <utility>

#include "api/access.h"
#include "api/agents/messages.h"
#include "api/agents/responses.h"
#include "api/command_routes.h"
#include "api/completion_request.h"
#include "api/info.h"
#include "api/pending_responses.h"
#include "api/status_page.h"
#include "api/worker_routes.h"
#include "base/log.h"

namespace lockstep {
namespace {

struct RouteCall {
  const HttpRequest& request;
  Front& front;
  Wake wake;

  JsonDocument body(int64_t json_bytes = JsonBudget::kChatBytes) const {
    return {request.body, "the request body", JsonBudget(json_bytes)};
  }
};

template <CompletionRequest (*read)(const Field&, Front&),
          int64_t kJsonBytes = JsonBudget::kPromptBytes>
HttpAnswer generating(RouteCall& call) {
  CompletionRequest request = read(call.body(kJsonBytes).root(), call.front);
  const auto effort =
      call.request.may_take_long ? grammar::WorkAllowance::kFull : grammar::WorkAllowance::kBrief;
  if (!call.front.constrain(request.sequences, effort)) return NeedsSlowWorker{};
  return start_completion(std::move(request), call.front, std::move(call.wake));
}

template <std::string (*convert)(const Field&, const Front&)>
HttpAnswer converting(RouteCall& call) {
  return json_response(convert(call.body().root(), call.front));
}

template <std::string (*describe)(const Front&)>
HttpAnswer describing(RouteCall& call) {
  return json_response(describe(call.front));
}

constexpr std::string_view kModelPath = "/v1/models/";

HttpAnswer one_model(RouteCall& call) {
  const std::string name = percent_decoded(call.request.path.substr(kModelPath.size()));
  if (auto model = retrieve_model(name, call.front)) return json_response(std::move(*model));
  return error_response(
      404, fmt::format("there is no model '{}': /v1/models lists the names", name.substr(0, 200)),
      "model");
}

bool is_ready(const Front& front) {
  return !front.closed() && front.engine().state() == CellState::kReady;
}

HttpAnswer health(RouteCall& call) {
  if (!is_ready(call.front)) return HttpResponse{.status = 503};
  std::optional<std::string> degradation = describe_degradation(call.front);
  return degradation ? json_response(std::move(*degradation)) : HttpResponse{};
}

HttpAnswer health_generate(RouteCall& call) {
  if (!is_ready(call.front)) return health(call);
  try {
    return start_health_probe(call.front, std::move(call.wake));
  } catch (const QueueFull&) {
    return health(call);  // A full queue is no reason to be restarted.
  }
}

HttpAnswer metrics(RouteCall& call) {
  Front& front = call.front;
  if (front.options().cells) front.metrics().follow_cells(front.options().cells());
  return HttpResponse{.content_type = "text/plain; version=0.0.4; charset=utf-8",
                      .body = front.metrics().scrape(front.engine().status())};
}

HttpAnswer link(RouteCall& call) {
  const auto& accept = call.front.options().accept_link;
  if (!accept) return error_response(404, "this server takes no router: name its cells instead");
  if (call.request.upgrade == kLinkProtocol) return ProtocolUpgrade{kLinkProtocol, accept};
  HttpResponse response = error_response(426, "this route is for lockstep route");
  response.header = fmt::format("Upgrade: {}", kLinkProtocol);
  return response;
}

HttpAnswer abort_request(RouteCall& call) {
  const JsonDocument body = call.body();
  const Field rid = body.root()["rid"];
  const bool all = body.root()["abort_all"].boolean().value_or(false);
  if (!all && rid.text().value_or("").empty()) {
    rid.reject("give the id of a request, or set abort_all to true");
  }
  call.front.abort(all ? std::nullopt : rid.text());
  return HttpResponse{};
}

HttpAnswer flush_cache(RouteCall& call) {
  const CellStatus cell = call.front.engine().status();
  const LoadStatus& load = cell.load;
  HttpResponse response{.content_type = "text/plain; charset=utf-8", .body = "Cache flushed.\n"};
  if (load.running + load.waiting == 0 || cell.paused || cell.sleeping) {
    call.front.engine().flush_cache();
    return response;
  }
  response.status = 400;
  response.body = fmt::format(
      "The cache was not flushed: {} requests are running and {} are waiting. Retry when idle.\n",
      load.running, load.waiting);
  return response;
}

template <HttpResponse (*manage)(const HttpRequest&, const ServerOptions&)>
HttpAnswer managing(RouteCall& call) {
  if (!call.front.options().cells) return error_response(404, "only lockstep route has workers");
  return manage(call.request, call.front.options());
}

struct Route {
  std::string_view method;
  std::string_view path;
  HttpAnswer (*answer)(RouteCall&);
  AccessLevel level = AccessLevel::kClient;  // The same for all methods of a path.

  bool matches(std::string_view requested) const {
    const bool is_folder = path.size() > 1 && path.ends_with('/');
    return is_folder ? requested.starts_with(path) : requested == path;
  }
};

constexpr Route kRoutes[] = {
    {"POST", "/v1/chat/completions", generating<read_chat_request, JsonBudget::kChatBytes>},
    {"POST", "/v1/completions", generating<read_completion_request>},
    {"POST", "/v1/messages", generating<read_messages_request, JsonBudget::kChatBytes>},
    {"POST", "/v1/messages/count_tokens", converting<count_messages_tokens>},
    {"POST", "/v1/responses", generating<read_responses_request, JsonBudget::kChatBytes>},
    {"POST", "/v1/responses/input_tokens", converting<count_responses_tokens>},
    {"POST", "/generate", generating<read_generate_request>},
    {"PUT", "/generate", generating<read_generate_request>},
    {"POST", "/abort_request", abort_request, AccessLevel::kAdmin},
    {"GET", "/flush_cache", flush_cache, AccessLevel::kAdmin},
    {"POST", "/flush_cache", flush_cache, AccessLevel::kAdmin},
    {"GET", "/workers", managing<list_workers>, AccessLevel::kAdmin},
    {"POST", "/workers", managing<add_worker>, AccessLevel::kAdmin},
    {"GET", kWorkerPath, managing<show_worker>, AccessLevel::kAdmin},
    {"DELETE", kWorkerPath, managing<remove_worker>, AccessLevel::kAdmin},
    {"GET", "/list_workers", managing<list_worker_urls>, AccessLevel::kAdmin},
    {"POST", "/add_worker", managing<add_worker_by_query>, AccessLevel::kAdmin},
    {"POST", "/remove_worker", managing<remove_worker_by_query>, AccessLevel::kAdmin},
    {"POST", "/tokenize", converting<tokenize>},
    {"POST", "/detokenize", converting<detokenize>},
    {"GET", "/health", health, AccessLevel::kPublic},
    {"GET", "/health_generate", health_generate},
    {"GET", "/metrics", metrics},
    {"GET", "/cluster", describing<describe_cluster>},
    {"GET", "/v1/models", describing<list_models>},
    {"GET", kModelPath, one_model},
    {"GET", "/get_model_info", describing<describe_model>},
    {"GET", "/model_info", describing<describe_model>},
    {"GET", "/get_server_info", describing<describe_server>},
    {"GET", "/server_info", describing<describe_server>},
    {"GET", "/tokenizer_info", describing<describe_tokenizer>},
    {"GET", kLinkPath, link, AccessLevel::kPublic},  // The handshake that follows checks the keys.
    {"GET", "/", [](RouteCall&) -> HttpAnswer { return status_page(); }, AccessLevel::kPublic},
};

HttpAnswer dispatch(RouteCall& call) {
  const HttpRequest& request = call.request;
  if (is_command_route(request.path)) {
    return answer_command_route(request, call.front, std::move(call.wake));
  }
  std::string allowed;
  for (const Route& route : kRoutes) {
    if (!route.matches(request.path)) continue;
    if (route.method == request.method) return route.answer(call);
    allowed += fmt::format("{}{}", allowed.empty() ? "" : ", ", route.method);
  }
  if (allowed.empty()) {
    return error_response(
        404,
        fmt::format("there is no route {}: an OpenAI client's base URL "
                    "ends in /v1 and an Anthropic client's does not; docs/api.md lists the routes",
                    request.path.substr(0, 200)));
  }
  return wrong_method_response(request, allowed);
}

}  // namespace

Routes::Routes(Engine& engine, ServedModel model, ServerOptions options)
    : front_(engine, std::move(model), std::move(options)) {}

std::optional<HttpResponse> Routes::screen(const HttpRequest& head) const {
  AccessLevel level = is_command_route(head.path) ? AccessLevel::kAdmin : AccessLevel::kClient;
  for (const Route& route : kRoutes) {
    if (route.matches(head.path)) level = route.level;
  }
  return check_access(head, level, front_.options());
}

std::string Routes::common_headers(const HttpRequest& head) const {
  return cors_headers(head, front_.options());
}

HttpAnswer Routes::handle(const HttpRequest& request, Wake wake) {
  RouteCall call{request, front_, std::move(wake)};
  try {
    return dispatch(call);
  } catch (const FieldError& error) {
    return error_response(400, error.what(), error.field());
  } catch (const Error& error) {
    return error_response(error.kind() == ErrorKind::kInput ? 400 : 503, error.what());
  } catch (const QueueFull& error) {
    return error_response(429, error.what());
  } catch (const std::exception& error) {
    log::error("{} failed: {}", request.path, error.what());
    return error_response(500, error.what());
  }
}

}  // namespace lockstep
