#pragma once

#include <poll.h>

#include <vector>

#include "base/channel.h"
#include "control/node_messages.h"

namespace lockstep {

// Far more than the largest step or heartbeat.
inline constexpr uint32_t kMostMessageBytes = 1U << 30;

// A node as the leader sees it: its own supervisor, or the connection to another's.
class Node {
 public:
  virtual ~Node() = default;

  virtual void send(const NodeCommand& command) = 0;
  // All that has happened since the last call, which should be within kHeartbeatInterval. Throws a
  // peer error if the node has sent something malformed.
  virtual std::vector<NodeReport> receive() = 0;
  virtual void add_interests(std::vector<pollfd>& interests) const = 0;
  virtual bool lost() const = 0;
};

class RemoteNode final : public Node {
 public:
  explicit RemoteNode(Channel channel) : channel_(std::move(channel)) {
    channel_.set_message_limit(kMostMessageBytes);
  }

  void send(const NodeCommand& command) override {
    channel_.send(wire::encode(command));
    if (std::holds_alternative<Shutdown>(command)) channel_.flush(Milliseconds(200));
  }
  std::vector<NodeReport> receive() override {
    std::vector<NodeReport> reports;
    while (const auto message = channel_.receive()) {
      reports.push_back(wire::decode<NodeReport>(*message));
    }
    return reports;
  }
  void add_interests(std::vector<pollfd>& interests) const override {
    interests.push_back(channel_.interest());
  }
  bool lost() const override { return channel_.closed(); }

 private:
  Channel channel_;
};

}  // namespace lockstep
