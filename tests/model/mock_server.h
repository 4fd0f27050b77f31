#pragma once

#include <functional>
#include <string>
#include <thread>

#include "base/file.h"

namespace lockstep::test {

struct MockRequest {
  std::string method;
  std::string path;
  std::string text;  // Up to the blank line.

  std::string header(const std::string& name) const;  // Empty if absent.
};

// An HTTP server on loopback. On a thread for each connection, it reads one request, sends whatever
// bytes the handler returns, and hangs up.
class MockServer {
 public:
  explicit MockServer(std::function<std::string(const MockRequest&)> handler);
  MockServer(const MockServer&) = delete;
  MockServer& operator=(const MockServer&) = delete;
  ~MockServer();

  const std::string& url() const { return url_; }

 private:
  void serve(int connection) const;

  std::function<std::string(const MockRequest&)> handler_;
  UniqueFd listener_;
  std::string url_;
  std::thread thread_;
};

}  // namespace lockstep::test
