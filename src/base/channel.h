#pragma once

#include <poll.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/file.h"
#include "base/units.h"

namespace lockstep {

// Length-prefixed messages over a stream socket. No call blocks unless it says so: what the peer
// is slow to read waits in memory.
class Channel {
 public:
  explicit Channel(UniqueFd socket);

  void send(std::string_view message);
  // The next whole message that has arrived. It also sends what it can of the backlog.
  std::optional<std::string> receive();
  // The peer has gone or sent an oversized frame, and every message before that has been received.
  bool closed() const { return closed_; }

  // Blocks until the backlog is sent, the peer has gone, or `limit` has passed.
  void flush(Milliseconds limit);
  // What to wait on before calling receive() again, once it has returned nothing.
  pollfd interest() const;

  void set_message_limit(uint32_t bytes) { message_limit_ = bytes; }
  int fd() const { return socket_.get(); }

 private:
  void send_backlog();
  std::optional<std::string> take_message();

  UniqueFd socket_;
  uint32_t message_limit_ = UINT32_MAX;
  std::string incoming_;
  size_t taken_ = 0;  // Of incoming_.
  std::string backlog_;
  size_t sent_ = 0;  // Of backlog_.
  bool closed_ = false;
};

// Sleeps until one of `interests` is ready, a signal arrives, or `limit` has passed.
void wait_for(std::span<pollfd> interests, std::chrono::microseconds limit);

}  // namespace lockstep
