#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "base/file.h"

// What routes see of HTTP. Only http_server.cc knows of sockets.
namespace lockstep {

struct HttpRequest {
  std::string method;  // HEAD arrives as GET.
  std::string path;    // Without the query.
  std::string authorization;
  std::string upgrade;  // The protocol that the client wants to switch to.
  std::string body;
  bool may_take_long = false;  // See NeedsSlowWorker.
};

struct HttpResponse {
  int status = 200;
  std::string content_type;  // Empty with no body.
  std::string body;
  std::string header;  // One more, as in "Allow: GET", or empty. Never a client's text.
};

HttpResponse json_response(std::string json);

// Flat as SGLang's, and nested under "error" as OpenAI's. `param` may be empty.
std::string error_json(int status, std::string_view message, std::string_view param = {});
HttpResponse error_response(int status, std::string_view message, std::string_view param = {});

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
  // sent, after each wake, and at least once a second. It runs on the thread that serves every
  // socket, so it must not block.
  virtual bool advance(std::string& events) = 0;

  // Of a complete response that does not stream. It runs on a worker thread.
  virtual HttpResponse result() = 0;
};

// Answering would keep a worker for seconds. The request is handed over again, with may_take_long,
// on a thread that no other kind of request needs.
struct NeedsSlowWorker {};

// The client is told that `protocol` follows, and `take` gets the socket.
struct Upgrade {
  std::string protocol;
  std::function<void(UniqueFd)> take;
};

using HttpAnswer =
    std::variant<HttpResponse, std::unique_ptr<PendingResponse>, NeedsSlowWorker, Upgrade>;

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // May refuse a request before its body is read. It must not block.
  virtual std::optional<HttpResponse> screen(const HttpRequest& head) const = 0;

  // Runs on worker threads, several at once.
  virtual HttpAnswer handle(const HttpRequest& request, Wake wake) = 0;
};

}  // namespace lockstep
