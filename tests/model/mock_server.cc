#include "model/mock_server.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <sstream>
#include <vector>

#include "base/error.h"

namespace lockstep::test {

std::string MockRequest::header(const std::string& name) const {
  const size_t found = text.find("\r\n" + name + ": ");
  if (found == std::string::npos) return "";
  const size_t value = found + name.size() + 4;
  return text.substr(value, text.find('\r', value) - value);
}

MockServer::MockServer(std::function<std::string(const MockRequest&)> handler)
    : handler_(std::move(handler)), listener_(socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  LOCKSTEP_CHECK(bind(listener_.get(), generic, size) == 0 && listen(listener_.get(), 16) == 0 &&
                 getsockname(listener_.get(), generic, &size) == 0);
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  thread_ = std::thread([this] {
    std::vector<std::jthread> connections;
    for (int next = 0; (next = accept(listener_.get(), nullptr, nullptr)) >= 0;) {
      connections.emplace_back([this, next] { serve(UniqueFd(next).get()); });
    }
  });
}

MockServer::~MockServer() {
  shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

void MockServer::serve(int connection) const {
  MockRequest request;
  for (char letter = 0; !request.text.ends_with("\r\n\r\n"); request.text += letter) {
    if (recv(connection, &letter, 1, 0) != 1) return;
  }
  std::istringstream(request.text) >> request.method >> request.path;
  const std::string reply = handler_(request);
  send(connection, reply.data(), reply.size(), MSG_NOSIGNAL);
}

}  // namespace lockstep::test
