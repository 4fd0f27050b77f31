#include "api/http_connection.h"

#include <algorithm>
#include <atomic>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>

#include "base/log.h"

namespace lockstep {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::awaitable;
using asio::redirect_error;
using asio::use_awaitable;
using asio::ip::tcp;
using boost::system::error_code;
using Parser = http::request_parser<http::string_body>;

constexpr size_t kMaxHeadBytes = size_t{64} << 10;
constexpr size_t kChunkBytes = size_t{64} << 10;  // A body beyond this counts as large.
constexpr int64_t kLargestBodiesHeld = 32;        // Or as many bytes in smaller ones.
constexpr Clock::time_point kNever = Clock::time_point::max();

std::string copy_of(boost::beast::string_view text) {
  return {text.data(), text.size()};
}

bool is_loopback(const asio::ip::address& address) {
  if (address.is_v4() || !address.to_v6().is_v4_mapped()) return address.is_loopback();
  return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).is_loopback();
}

}  // namespace

class HttpConnection : public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(HttpConnections& connections, tcp::socket socket)
      : connections_(connections),
        socket_(std::move(socket)),
        signal_(socket_.get_executor(), kNever) {
    connections_.open.insert(this);
  }

  ~HttpConnection() {
    hold_body_bytes(0);
    connections_.open.erase(this);
  }

  static awaitable<void> run(std::shared_ptr<HttpConnection> self) {
    try {
      self->socket_.set_option(tcp::no_delay(true));
      self->socket_.non_blocking(true);
      while (self->keep_alive_) co_await self->serve_request();
      if (self->socket_.is_open()) co_await self->drain();
    } catch (const boost::system::system_error& error) {
      log::debug("lost a client: {}", error.what());
    } catch (const std::exception& error) {
      log::error("dropped a client: {}", error.what());
    }
    self->close();
    self->discard_pending();
  }

  void tick(Clock::time_point now) {
    const bool stopping = connections_.stop_by != kNever;
    if (now >= std::min(deadline_, connections_.stop_by) || (stopping && !answering_)) close();
    wake();
  }

 private:
  HttpWorkers& workers() const { return connections_.workers; }

  // Cancels the request of a client that has left.
  void discard_pending() {
    HttpWorkers::Pool* pool = pending_ ? workers().for_reply(pending_->bytes_held()) : nullptr;
    if (pool == nullptr) return pending_.reset();
    workers().post(*pool, [pending = std::move(pending_)]() mutable { pending.reset(); });
  }

  awaitable<void> serve_request() {
    HttpRequest request;
    common_headers_.clear();
    std::optional<HttpResponse> refusal = co_await read(request);
    answering_ = true;
    if (refusal) {
      keep_alive_ = false;  // The rest of the request may still be on its way.
      co_await send(*refusal);
    } else {
      co_await answer(request);
      if (socket_.is_open()) socket_.cancel();  // Ends the watch for a hang-up.
    }
    answering_ = false;
    buffer_.shrink_to_fit();
  }

  // Returns the response to a request that is not worth reading to its end.
  awaitable<std::optional<HttpResponse>> read(HttpRequest& request) {
    Parser parser;
    parser.header_limit(kMaxHeadBytes);
    parser.body_limit(static_cast<uint64_t>(connections_.limits.max_body_bytes));
    error_code error;
    allow(connections_.limits.client_timeout);
    co_await http::async_read_header(socket_, buffer_, parser,
                                     redirect_error(use_awaitable, error));
    error_format_ = error_format_of(copy_of(parser.get().target()));
    if (error) co_return refusal_for(error);
    take_head(parser, request);
    common_headers_ = connections_.handler.common_headers(request);
    if (auto refusal = connections_.handler.screen(request)) co_return refusal;

    const bool expects_continue =
        boost::beast::iequals(parser.get()[http::field::expect], "100-continue");
    if (expects_continue && chunked_) co_await write("HTTP/1.1 100 Continue\r\n\r\n");
    allow(connections_.limits.client_timeout);
    parser.eager(true);
    while (!parser.is_done()) {
      co_await http::async_read_some(socket_, buffer_, parser,
                                     redirect_error(use_awaitable, error));
      if (error) co_return refusal_for(error);
      const size_t received = parser.get().body().size();
      buffer_.reserve(std::min(received, kChunkBytes));  // Beast reads as much as fits.
      if (!hold_body_bytes(received)) {
        hold_body_bytes(0);
        co_return error_response(429, "too many requests are being read: retry shortly");
      }
    }
    request.body = std::move(parser.get().body());
    deadline_ = kNever;
    co_return std::nullopt;
  }

  void take_head(const Parser& parser, HttpRequest& request) {
    const auto& head = parser.get();
    head_only_ = head.method() == http::verb::head;
    chunked_ = head.version() >= 11;
    keep_alive_ = chunked_ && head.keep_alive();
    request.method = head_only_ ? "GET" : copy_of(head.method_string());
    const size_t mark = head.target().find('?');
    request.path = copy_of(head.target().substr(0, mark));
    if (mark < head.target().size()) request.query = copy_of(head.target().substr(mark + 1));
    request.authorization = copy_of(head[http::field::authorization]);
    request.api_key = copy_of(head["X-Api-Key"]);
    request.upgrade = copy_of(head[http::field::upgrade]);
    request.host = copy_of(head[http::field::host]);
    request.origin = copy_of(head[http::field::origin]);
    request.fetch_site = copy_of(head["Sec-Fetch-Site"]);
    request.preflight_headers = copy_of(head[http::field::access_control_request_headers]);
    request.has_browser_agent = head[http::field::user_agent].starts_with("Mozilla/");
    request.over_loopback = is_loopback(socket_.local_endpoint().address());
  }

  HttpResponse refusal_for(error_code error) const {
    if (error == http::error::body_limit) {
      return error_response(413, fmt::format("the request body is larger than {}: send less",
                                             format_bytes(connections_.limits.max_body_bytes)));
    }
    if (error == http::error::header_limit) {
      return error_response(431, fmt::format("the request's headers are larger than {}: send less",
                                             format_bytes(kMaxHeadBytes)));
    }
    const bool client_left =
        error == http::error::end_of_stream || error == http::error::partial_message ||
        error.category() != make_error_code(http::error::bad_method).category();
    if (client_left) throw boost::system::system_error(error);
    return error_response(400, fmt::format("the request is not valid HTTP: {}", error.message()));
  }

  // Counts this connection's body as that large. Returns whether all together are within bounds.
  bool hold_body_bytes(size_t bytes) {
    const auto total = [&](size_t size) -> int64_t& {
      return size > kChunkBytes ? connections_.large_body_bytes : connections_.small_body_bytes;
    };
    total(body_bytes_) -= static_cast<int64_t>(body_bytes_);
    body_bytes_ = bytes;
    total(bytes) += static_cast<int64_t>(bytes);
    return total(bytes) <= kLargestBodiesHeld * connections_.limits.max_body_bytes;
  }

  awaitable<void> answer(HttpRequest& request) {
    HttpAnswer answer;
    const std::function<void()> handle = [&, wake_up = make_wake()] {
      answer = connections_.handler.handle(request, wake_up);
      if (!std::holds_alternative<NeedsSlowWorker>(answer)) std::string().swap(request.body);
    };
    co_await run_on(&workers().for_request(request.body.size()), handle);
    if (const auto* upgrade = std::get_if<ProtocolUpgrade>(&answer))
      co_return co_await hand_over(*upgrade);
    if (!std::holds_alternative<HttpResponse>(answer)) watch_for_hang_up();
    if (std::holds_alternative<NeedsSlowWorker>(answer)) {
      request.may_take_long = true;
      co_await run_on(&workers().for_slow_request(), handle);
    }
    hold_body_bytes(0);

    if (auto* response = std::get_if<HttpResponse>(&answer)) co_return co_await send(*response);
    pending_ = std::move(std::get<std::unique_ptr<PendingResponse>>(answer));
    if (pending_->streams()) co_return co_await stream();
    co_await send_when_complete();
  }

  awaitable<void> hand_over(const ProtocolUpgrade& upgrade) {
    const std::string head =
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: " + upgrade.protocol +
        "\r\n\r\n";
    co_await write(head);
    upgrade.take(UniqueFd(socket_.release()));
    keep_alive_ = false;
  }

  awaitable<void> send_when_complete() {
    bool complete = false;
    const std::function<void()> advance = [&] {
      std::string no_events;
      complete = pending_->advance(no_events);
    };
    while (true) {
      co_await run_on(workers().for_reply(pending_->bytes_to_advance()), advance);
      if (complete) break;
      co_await wait_for_wake();
    }
    HttpResponse response;
    const std::function<void()> finish = [&] {
      response = std::exchange(pending_, nullptr)->result();
    };
    co_await run_on(workers().for_reply(pending_->bytes_held()), finish);
    co_await send(response);
  }

  awaitable<void> stream() {
    std::string out = head_of(200, "text/event-stream");
    out += "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n";
    out += chunked_ ? "Transfer-Encoding: chunked\r\n\r\n" : "\r\n";
    bool complete = false;
    bool has_events = false;
    const std::function<void()> advance = [&] {
      std::string events;
      complete = pending_->advance(events);
      has_events = !events.empty();
      if (chunked_ && has_events) out += fmt::format("{:x}\r\n", events.size());
      out.append(events).append(chunked_ && has_events ? "\r\n" : "");
      if (chunked_ && complete) out += "0\r\n\r\n";
    };
    const std::function<void()> release = [&] { pending_.reset(); };
    while (!complete) {
      co_await run_on(workers().for_reply(pending_->bytes_to_advance()), advance);
      // Before the last event is sent, so that the client's next request finds room in the queue.
      if (complete) co_await run_on(workers().for_reply(pending_->bytes_held()), release);
      co_await write(out);
      std::string().swap(out);
      if (!complete && !has_events) co_await wait_for_wake();
    }
  }

  awaitable<void> send(HttpResponse& response) {
    if (response.failure)
      response.body = error_json(error_format_, response.status, *response.failure);
    std::string out = head_of(response.status, response.content_type);
    if (!response.header.empty()) out += response.header + "\r\n";
    out += fmt::format("Content-Length: {}\r\n\r\n", response.body.size());
    const std::string_view body = head_only_ ? std::string_view() : response.body;
    const std::string_view start = body.substr(0, kChunkBytes);  // The rest is not copied.
    out += start;
    co_await write(out);
    co_await write(body.substr(start.size()));
  }

  std::string head_of(int status, std::string_view content_type) {
    if (connections_.stop_by != kNever) keep_alive_ = false;
    const std::string reason = copy_of(http::obsolete_reason(http::int_to_status(status)));
    std::string head = fmt::format("HTTP/1.1 {} {}\r\n", status, reason);
    if (!content_type.empty()) head += fmt::format("Content-Type: {}\r\n", content_type);
    if (!keep_alive_) head += "Connection: close\r\n";
    return head + common_headers_;
  }

  awaitable<void> write(std::string_view bytes) {
    while (!bytes.empty()) {
      allow(connections_.limits.client_timeout);
      const asio::const_buffer rest(bytes.data(), bytes.size());
      bytes.remove_prefix(co_await socket_.async_write_some(rest, use_awaitable));
    }
    deadline_ = kNever;
  }

  // Closing with unread input resets the connection, and the client may lose the response.
  awaitable<void> drain() {
    socket_.shutdown(tcp::socket::shutdown_send);
    allow(kHttpGrace);
    buffer_.clear();
    const asio::mutable_buffer scratch = buffer_.prepare(kChunkBytes);
    for (error_code error; !error;) {
      co_await socket_.async_read_some(scratch, redirect_error(use_awaitable, error));
    }
  }

  // Only a read shows that a client has left while nothing is being written to it. What it finds
  // instead is the next request, which is kept.
  void watch_for_hang_up() {
    socket_.async_wait(tcp::socket::wait_read, [self = shared_from_this()](error_code error) {
      if (error || !self->answering_) return;
      self->buffer_.commit(self->socket_.read_some(self->buffer_.prepare(512), error));
      if (error && error != asio::error::would_block) return self->close();
      if (self->buffer_.size() < kMaxHeadBytes) self->watch_for_hang_up();
    });
  }

  // Runs `job` on this thread if `pool` is null. Waits for it even if the client leaves, since it
  // refers to the caller's variables.
  awaitable<void> run_on(HttpWorkers::Pool* pool, const std::function<void()>& job) {
    if (pool == nullptr) co_return job();
    std::exception_ptr failure;
    bool done = false;
    workers().post(*pool, [&, executor = socket_.get_executor()] {
      try {
        if (!closed_) job();
      } catch (...) {
        failure = std::current_exception();
      }
      asio::post(executor, [&] {
        done = true;
        signal();
      });
    });
    while (!done) co_await wait_for_signal();
    if (failure) std::rethrow_exception(failure);
    throw_if_closed();
  }

  Wake make_wake() {
    return [weak = weak_from_this(), executor = socket_.get_executor()] {
      asio::post(executor, [weak] {
        if (const auto self = weak.lock()) self->wake();
      });
    };
  }

  awaitable<void> wait_for_wake() {
    while (!woken_) co_await wait_for_signal();
    woken_ = false;
    throw_if_closed();
  }

  awaitable<void> wait_for_signal() {
    error_code cancelled;
    co_await signal_.async_wait(redirect_error(use_awaitable, cancelled));
  }

  void signal() { signal_.cancel(); }

  void wake() {
    woken_ = true;
    signal();
  }

  void allow(Milliseconds time) { deadline_ = Clock::now() + time; }

  void throw_if_closed() const {
    if (closed_) throw boost::system::system_error(asio::error::connection_aborted);
  }

  void close() {
    closed_ = true;
    error_code already_closed;
    socket_.close(already_closed);  // NOLINT(bugprone-unused-return-value)
    wake();
  }

  HttpConnections& connections_;
  tcp::socket socket_;
  boost::beast::flat_buffer buffer_;
  asio::steady_timer signal_;  // Never expires: cancelling it resumes the coroutine.
  Clock::time_point deadline_ = kNever;
  std::string common_headers_;                       // Of the request that is being answered.
  ErrorFormat error_format_ = ErrorFormat::kSglang;  // Likewise.
  std::unique_ptr<PendingResponse> pending_;
  size_t body_bytes_ = 0;
  std::atomic<bool> closed_ = false;
  bool woken_ = false;  // Since pending_ last advanced.
  bool answering_ = false;
  bool keep_alive_ = true;
  bool chunked_ = true;  // False for HTTP/1.0, whose streams end by closing.
  bool head_only_ = false;
};

void HttpConnections::serve(tcp::socket socket) {
  const auto executor = socket.get_executor();
  auto connection = std::make_shared<HttpConnection>(*this, std::move(socket));
  asio::co_spawn(executor, HttpConnection::run(std::move(connection)), asio::detached);
}

void HttpConnections::sweep() const {
  const Clock::time_point now = Clock::now();
  for (HttpConnection* connection : open) connection->tick(now);
}

}  // namespace lockstep
