#include "router/dial.h"

#include <sys/socket.h>

#include <cerrno>

#include "api/server_options.h"
#include "base/error.h"

namespace lockstep::router {
namespace {

constexpr Milliseconds kConnectLimit{2000};
constexpr Milliseconds kNap{50};
constexpr double kSecondsToAnswer = 30;  // A tokenizer of some megabytes is part of the answer.
constexpr size_t kMostHeadBytes = 8 << 10;
constexpr uint32_t kMostBuildBytes = 256;
constexpr uint32_t kMostMessageBytes = 256 << 20;

// Its methods throw an input error where the cell is refused, and a peer error otherwise.
class Call {
 public:
  Call(const Endpoint& endpoint, const std::atomic<bool>& stop)
      : endpoint_(endpoint), stop_(stop), link_(connect_to(endpoint, kConnectLimit)) {}

  void upgrade(const std::string& api_key) {
    write_all(
        link_.fd(),
        fmt::format("GET {} HTTP/1.1\r\nHost: {}\r\nConnection: Upgrade\r\nUpgrade: {}\r\n{}\r\n",
                    kLinkPath, endpoint_.text(), kLinkProtocol,
                    api_key.empty() ? "" : "Authorization: Bearer " + api_key + "\r\n"),
        "the connection");
    const std::string head = read_head();
    const std::string status = head.starts_with("HTTP/1.") ? head.substr(9, 3) : "";
    if (status == "101") return;
    if (status == "401") fail_input("it wants another API key: give that as --worker-api-key");
    if (status.starts_with('5')) fail(ErrorKind::kPeer, "it answers with status {}", status);
    fail_input("it answers GET {} with '{:.60}': name the HTTP port of a lockstep serve", kLinkPath,
               head.substr(0, head.find('\r')));
  }

  Dialled greet(const Hello& hello) {
    link_.send(wire::encode(hello));
    link_.set_message_limit(kMostBuildBytes);
    if (const std::string build = next_message(); build != hello.build) {
      fail_input("the build of lockstep is {} on it and {} on this router", build, hello.build);
    }
    link_.set_message_limit(kMostMessageBytes);
    Greeting greeting = decode_greeting(next_message());
    return {.link = std::move(link_), .greeting = std::move(greeting)};
  }

 private:
  // Byte by byte, so that nothing after the head is taken.
  std::string read_head() {
    std::string head;
    while (!head.ends_with("\r\n\r\n") && head.size() < kMostHeadBytes) {
      char byte = 0;
      const ssize_t count = recv(link_.fd(), &byte, 1, MSG_DONTWAIT);
      if (count > 0) {
        head += byte;
      } else if (count < 0 && errno == EAGAIN) {
        wait();
      } else {
        fail(ErrorKind::kPeer, "it has closed the connection");
      }
    }
    return head + std::string(12, '\r');  // Even a short one has room for a status.
  }

  std::string next_message() {
    for (;; wait()) {
      if (std::optional<std::string> message = link_.receive()) return std::move(*message);
      if (link_.closed()) fail(ErrorKind::kPeer, "it has closed the connection");
    }
  }

  void wait() {
    if (stop_ || seconds_since(start_) > kSecondsToAnswer) {
      fail(ErrorKind::kPeer, "it takes the connection, but does not answer");
    }
    pollfd interest = link_.interest();
    wait_for({&interest, 1}, kNap);
  }

  const Endpoint& endpoint_;
  const std::atomic<bool>& stop_;
  Channel link_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace

Dialled dial(const Endpoint& endpoint, const std::string& api_key, const Hello& hello,
             const std::atomic<bool>& stop) {
  try {
    Call call(endpoint, stop);
    call.upgrade(api_key);
    return call.greet(hello);
  } catch (const Error& error) {
    return {.problem = error.what(), .refused = error.kind() == ErrorKind::kInput};
  }
}

}  // namespace lockstep::router
