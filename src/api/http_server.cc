#include "api/http_server.h"

#include <fcntl.h>

// Boost 1.74 uses std::exchange without including its header.
#include <utility>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <thread>

#include "api/http_connection.h"
#include "base/error.h"
#include "base/log.h"
#include "base/soft_limits.h"

namespace lockstep {
namespace {

namespace asio = boost::asio;
using asio::awaitable;
using asio::redirect_error;
using asio::use_awaitable;
using asio::ip::tcp;
using boost::system::error_code;

constexpr Milliseconds kTick{250};

// Ranks are child processes, and must not keep a port or a client's connection open.
void close_on_exec(int descriptor) {
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
}

// A name with both kinds of address takes IPv4, which every client tries.
tcp::endpoint resolve(asio::io_context& io, std::string host, int port) {
  if (port < 0 || port > UINT16_MAX) fail_input("--port is {}: it must be from 0 to 65535", port);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  error_code error;
  const auto found =
      tcp::resolver(io).resolve(host, std::to_string(port), tcp::resolver::numeric_service, error);
  if (error) {
    fail_input("--host is \"{}\", which has no address ({}): give one of this machine's", host,
               error.message());
  }
  for (const auto& entry : found) {
    if (entry.endpoint().address().is_v4()) return entry.endpoint();
  }
  return found.begin()->endpoint();
}

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const std::string& host, int port) : endpoint_(resolve(io_, host, port)) {
    try {
      acceptor_.open(endpoint_.protocol());
      close_on_exec(acceptor_.native_handle());
      acceptor_.set_option(tcp::acceptor::reuse_address(true));
      if (endpoint_.address().is_v6()) acceptor_.set_option(asio::ip::v6_only(false));
      acceptor_.bind(endpoint_);
      acceptor_.listen(UINT16_MAX);  // The kernel lowers this to its own limit.
      endpoint_ = acceptor_.local_endpoint();
    } catch (const boost::system::system_error& error) {
      const bool clash = error.code() == asio::error::address_in_use;
      fail(ErrorKind::kSystem, "cannot listen on {}: {}; {}", url(), error.code().message(),
           clash ? "stop the program that holds the port, or choose another with --port"
                 : "check --host and --port");
    }
  }

  int port() const { return endpoint_.port(); }

  std::string url() const {
    const std::string address = endpoint_.address().to_string();
    return fmt::format("http://{}:{}", endpoint_.address().is_v6() ? "[" + address + "]" : address,
                       port());
  }

  void start(HttpHandler& handler, HttpLimits limits) {
    LOCKSTEP_CHECK(!connections_);
    raise_soft_limits();
    connections_.emplace(handler, limits);
    asio::co_spawn(io_, accept(), asio::detached);
    asio::co_spawn(io_, keep_time(), asio::detached);
    thread_ = std::thread([this] { io_.run(); });
  }

  void stop() {
    if (!thread_.joinable()) return;
    asio::post(io_, [this] {
      connections_->stop_by = Clock::now() + kHttpGrace;
      acceptor_.close();
      ticker_.cancel();
    });
    thread_.join();
    connections_->workers.join();
  }

 private:
  awaitable<void> accept() {
    while (acceptor_.is_open()) {
      error_code error;
      tcp::socket socket = co_await acceptor_.async_accept(redirect_error(use_awaitable, error));
      if (!acceptor_.is_open()) break;
      if (error) {
        // Out of descriptors, most likely. Clients wait in the kernel's backlog meanwhile.
        log::warning("cannot accept a connection: {}", error.message());
        asio::steady_timer pause(io_, kTick);
        co_await pause.async_wait(use_awaitable);
        continue;
      }
      close_on_exec(socket.native_handle());
      connections_->serve(std::move(socket));
    }
  }

  // One sweep over all connections is far cheaper than a timer set for every write.
  awaitable<void> keep_time() {
    while (acceptor_.is_open() || !connections_->open.empty()) {
      error_code cancelled;
      ticker_.expires_after(acceptor_.is_open() ? kTick : kTick / 25);
      co_await ticker_.async_wait(redirect_error(use_awaitable, cancelled));
      connections_->sweep();
    }
  }

  asio::io_context io_{1};
  tcp::endpoint endpoint_;
  tcp::acceptor acceptor_{io_};
  asio::steady_timer ticker_{io_};
  std::optional<HttpConnections> connections_;
  std::thread thread_;
};

HttpServer::HttpServer(const std::string& host, int port)
    : listener_(std::make_unique<Listener>(host, port)) {}

HttpServer::~HttpServer() {
  stop();
}

int HttpServer::port() const {
  return listener_->port();
}

std::string HttpServer::url() const {
  return listener_->url();
}

void HttpServer::start(HttpHandler& handler, HttpLimits limits) {
  listener_->start(handler, limits);
}

void HttpServer::stop() {
  listener_->stop();
}

}  // namespace lockstep
