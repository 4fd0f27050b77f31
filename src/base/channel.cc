#include "base/channel.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace lockstep {

Channel::Channel(UniqueFd socket) : socket_(std::move(socket)) {}

void Channel::send(std::string_view message) {
  LOCKSTEP_CHECK(message.size() <= UINT32_MAX);
  const auto size = static_cast<uint32_t>(message.size());
  backlog_.append(reinterpret_cast<const char*>(&size), sizeof(size));
  backlog_ += message;
  send_backlog();
}

void Channel::send_backlog() {
  while (sent_ < backlog_.size()) {
    const ssize_t count =
        ::send(fd(), backlog_.data() + sent_, backlog_.size() - sent_, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count >= 0) {
      sent_ += count;
    } else if (errno == EAGAIN) {
      return;
    } else if (errno != EINTR) {
      break;  // The peer has gone; receive() reports it after the peer's last words.
    }
  }
  backlog_.clear();
  sent_ = 0;
}

std::optional<std::string> Channel::take_message() {
  uint32_t size = 0;
  const size_t available = incoming_.size() - taken_;
  if (available < sizeof(size)) return {};
  std::memcpy(&size, incoming_.data() + taken_, sizeof(size));
  closed_ = size > message_limit_;
  if (closed_ || available - sizeof(size) < size) return {};
  taken_ += sizeof(size) + size;
  return incoming_.substr(taken_ - size, size);
}

std::optional<std::string> Channel::receive() {
  send_backlog();
  std::array<char, 1 << 16> block;
  while (!closed_) {
    if (auto message = take_message()) return message;
    if (closed_) break;
    incoming_.erase(0, std::exchange(taken_, 0));
    const ssize_t count = recv(fd(), block.data(), block.size(), MSG_DONTWAIT);
    if (count > 0) {
      incoming_.append(block.data(), count);
    } else if (count < 0 && errno == EAGAIN) {
      break;
    } else if (count == 0 || errno != EINTR) {
      closed_ = true;
    }
  }
  return {};
}

void Channel::flush(Milliseconds limit) {
  const Clock::time_point deadline = Clock::now() + limit;
  for (send_backlog(); !backlog_.empty() && Clock::now() < deadline; send_backlog()) {
    pollfd writable{.fd = fd(), .events = POLLOUT};
    wait_for({&writable, 1}, Milliseconds(10));
  }
}

pollfd Channel::interest() const {
  return {.fd = closed_ ? -1 : fd(),
          .events = static_cast<int16_t>(backlog_.empty() ? POLLIN : POLLIN | POLLOUT)};
}

void wait_for(std::span<pollfd> interests, std::chrono::microseconds limit) {
  const timespec timeout{.tv_sec = limit.count() / 1000000,
                         .tv_nsec = limit.count() % 1000000 * 1000};
  if (ppoll(interests.data(), interests.size(), &timeout, nullptr) < 0 && errno != EINTR) {
    fail_errno("cannot wait for a control connection");
  }
}

}  // namespace lockstep
