#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/units.h"

namespace lockstep {

// Short messages between two processes of one machine, each with a few open descriptors.
class DescriptorSocket {
 public:
  struct Message {
    std::string bytes;
    std::vector<UniqueFd> descriptors;
  };

  static std::pair<UniqueFd, UniqueFd> make_pair();
  // On a stream socket, messages stay apart only if every one carries a descriptor.
  explicit DescriptorSocket(UniqueFd socket) : socket_(std::move(socket)) {}

  // `bytes` is not empty. It never blocks, and returns false if the peer has gone or does not read.
  bool send(std::string_view bytes, const std::vector<int>& descriptors = {}) const;
  // Absent if none arrives within `limit`, or the peer has gone.
  std::optional<Message> receive(Milliseconds limit);
  bool closed() const { return !socket_.valid(); }
  int fd() const { return socket_.get(); }

 private:
  UniqueFd socket_;
};

}  // namespace lockstep
