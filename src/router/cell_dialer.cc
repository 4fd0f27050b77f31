#include "router/cell_dialer.h"

#include <sys/socket.h>

#include <cerrno>

#include "api/server_options.h"
#include "base/error.h"

namespace lockstep::router {
namespace {

constexpr Milliseconds kConnectLimit{2000};
constexpr Milliseconds kAnswerLimit{30'000};  // A tokenizer of some megabytes is part of it.
constexpr size_t kMostHeadBytes = 8 << 10;
constexpr uint32_t kMostMessageBytes = 256 << 20;

// Byte by byte, so that the challenge that follows the head stays in the socket.
std::string read_response_head(int socket) {
  const Clock::time_point start = Clock::now();
  std::string head;
  while (!head.ends_with("\r\n\r\n") && head.size() < kMostHeadBytes) {
    char byte = 0;
    const ssize_t count = recv(socket, &byte, 1, MSG_DONTWAIT);
    if (count > 0) {
      head += byte;
    } else if (count == 0 || errno != EAGAIN) {
      fail(ErrorKind::kPeer, "it has closed the connection");
    } else if (Clock::now() - start > kAnswerLimit) {
      fail(ErrorKind::kPeer, "it takes the connection, but does not answer");
    } else {
      pollfd readable{.fd = socket, .events = POLLIN};
      wait_for({&readable, 1}, Milliseconds(1000));
    }
  }
  return head;
}

// The request bears no key: the handshake that follows takes its place.
void upgrade_to_link(int socket, const Endpoint& endpoint) {
  write_all(socket,
            fmt::format("GET {} HTTP/1.1\r\nHost: {}\r\nConnection: Upgrade\r\nUpgrade: {}\r\n\r\n",
                        kLinkPath, endpoint.text(), kLinkProtocol),
            "the connection");
  const std::string head = read_response_head(socket);
  const std::string status = head.starts_with("HTTP/1.") ? head.substr(9, 3) : "";
  if (status == "101") return;
  if (status.starts_with('5')) fail(ErrorKind::kPeer, "it answers with status {}", status);
  fail_input(
      "it answers GET {} with '{:.60}': name the HTTP port of a lockstep serve of this build",
      kLinkPath, head.substr(0, head.find('\r')));
}

}  // namespace

DialOptions link_options(const Endpoint& endpoint, const Credentials& credentials,
                         const Hello& hello) {
  return {.endpoint = endpoint,
          .kind = LinkKind::kRouter,
          .credentials = credentials,
          .hello = wire::encode(hello),
          .connect_limit = kConnectLimit,
          .limit = kAnswerLimit,
          .message_limit = kMostMessageBytes,
          .prepare = [endpoint](int socket) { upgrade_to_link(socket, endpoint); }};
}

CellDescription read_description(std::string_view reply, const std::string& build) {
  const auto decoded = wire::decode<HelloReply>(reply);
  if (decoded.build != build) {
    fail_input("the build of lockstep is {} on it and {} on this router", decoded.build, build);
  }
  return decode_description(decoded.description);
}

}  // namespace lockstep::router
