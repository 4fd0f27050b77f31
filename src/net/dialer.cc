#include "net/dialer.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "base/error.h"

namespace lockstep {

Dialer::Dialer(DialOptions options)
    : handshake_(options.kind, std::move(options.credentials), std::move(options.hello)),
      message_limit_(options.message_limit),
      limit_(options.limit) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("cannot connect");
  thread_ended_ = UniqueFd(ends[0]);
  std::packaged_task task([endpoint = std::move(options.endpoint), limit = options.connect_limit,
                           prepare = std::move(options.prepare)] {
    UniqueFd socket = connect_to(endpoint, limit);
    if (prepare) prepare(socket.get());
    return socket;
  });
  socket_ = task.get_future();
  thread_ =
      std::thread([task = std::move(task), running = UniqueFd(ends[1])]() mutable { task(); });
}

Dialer::~Dialer() {
  if (thread_.joinable()) thread_.detach();
}

std::optional<DialedConnection> Dialer::poll() {
  if (!channel_ && socket_.wait_for(Milliseconds(0)) == std::future_status::ready) {
    thread_.join();
    channel_.emplace(socket_.get()).set_message_limit(kMostHandshakeBytes);
  }
  if (auto connection = channel_ ? converse(*channel_) : std::nullopt) return connection;
  if (Clock::now() - start_ > limit_) {
    fail(ErrorKind::kPeer, "it does not answer within {:g} s", limit_.count() / 1000.0);
  }
  return {};
}

std::optional<DialedConnection> Dialer::converse(Channel& channel) {
  while (std::optional<std::string> message = channel.receive()) {
    if (const std::optional<SecretKind> proven = handshake_.proven()) {
      return DialedConnection{std::move(channel), *proven, std::move(*message)};
    }
    if (const auto answer = handshake_.on_message(*message)) channel.send(*answer);
    if (handshake_.proven()) channel.set_message_limit(message_limit_);
  }
  if (channel.closed()) fail(ErrorKind::kPeer, "it has closed the connection");
  return {};
}

pollfd Dialer::interest() const {
  return channel_ ? channel_->interest() : pollfd{.fd = thread_ended_.get(), .events = POLLIN};
}

DialedConnection Dialer::wait(const std::function<bool()>& interrupted) {
  while (!interrupted || !interrupted()) {
    if (std::optional<DialedConnection> connection = poll()) return std::move(*connection);
    pollfd ready = interest();
    wait_for({&ready, 1}, Milliseconds(50));
  }
  fail(ErrorKind::kPeer, "the attempt was interrupted");
}

}  // namespace lockstep
