#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/file.h"

// What routes see of HTTP. Only http_server.cc and http_connection.cc know of sockets.
namespace lockstep {

struct HttpRequest {
  std::string method;  // HEAD arrives as GET.
  std::string path;    // Without the query.
  std::string query;   // Without the "?".
  std::string authorization;
  std::string api_key;  // X-Api-Key, which Anthropic's clients send.
  std::string upgrade;  // The protocol that the client wants to switch to.
  std::string body;
  bool may_take_long = false;  // See NeedsSlowWorker.

  // What tells a web page's request from a program's. A header that is absent is empty.
  std::string host;
  std::string origin;
  std::string fetch_site;         // Sec-Fetch-Site.
  std::string preflight_headers;  // Access-Control-Request-Headers.
  bool has_browser_agent = false;
  bool over_loopback = false;
};

struct HttpResponse {
  int status = 200;
  std::string content_type;  // Empty with no body.
  std::string body;
  std::string header;  // More of them, as in "Allow: GET", with CRLF between two.

  // In place of `body`. The connection writes it in the format of the route's API.
  struct Failure {
    std::string message;
    std::string param;  // The field at fault; may be empty.
  };
  std::optional<Failure> failure;
};

enum class ErrorFormat : uint8_t {
  kSglang,  // Flat as SGLang's, and nested under "error" too, for OpenAI's clients.
  kOpenAi,
  kAnthropic,
};
ErrorFormat error_format_of(std::string_view path);

HttpResponse json_response(std::string json);

std::string error_json(ErrorFormat format, int status, const HttpResponse::Failure& failure);
HttpResponse error_response(int status, std::string_view message, std::string_view param = {});

// `allowed` is as in "GET, POST".
HttpResponse wrong_method_response(const HttpRequest& request, std::string_view allowed);

// Asks for a call of advance(). Any thread may call it, but not once its response is destroyed.
using Wake = std::function<void()>;

// A response that takes time. The server pulls from it, and only while the client keeps up, so
// nothing piles up in between. If the client leaves, it is destroyed early.
class PendingResponse {
 public:
  virtual ~PendingResponse() = default;

  // Whether it is a 200 with server-sent events.
  virtual bool streams() const = 0;

  // Appends some new events and returns whether it is complete. It is called again once those are
  // sent, after each wake, and at least once a second. It must not block.
  virtual bool advance(std::string& events) = 0;

  // Of a complete response that does not stream.
  virtual HttpResponse result() = 0;

  // Roughly how much data the next advance() handles, and how much result() and the destructor do.
  // Only small work runs on the thread that serves every socket; the rest goes to a worker.
  virtual size_t bytes_to_advance() { return 0; }
  virtual size_t bytes_held() const { return 0; }
};

// Answering would keep a worker for seconds. The handler gets the request again, with
// may_take_long, on a thread that no other kind of request needs.
struct NeedsSlowWorker {};

// The client is told that `protocol` follows, and `take` gets the socket.
struct ProtocolUpgrade {
  std::string protocol;
  std::function<void(UniqueFd)> take;
};

using HttpAnswer =
    std::variant<HttpResponse, std::unique_ptr<PendingResponse>, NeedsSlowWorker, ProtocolUpgrade>;

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // May answer a request before its body is read, usually to refuse it. It must not block.
  virtual std::optional<HttpResponse> screen(const HttpRequest& head) const = 0;

  // Headers for any response to that request, each ending in CRLF.
  virtual std::string common_headers(const HttpRequest& head) const = 0;

  // Runs on worker threads, several at once.
  virtual HttpAnswer handle(const HttpRequest& request, Wake wake) = 0;
};

// Decoded, and in order.
std::vector<std::string> query_values(const HttpRequest& request, std::string_view name);

// Of a part of a URL. A % without two hexadecimal digits stays as it is.
std::string percent_decoded(std::string_view text);

}  // namespace lockstep
