#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "base/channel.h"
#include "cluster/socket.h"
#include "router/messages.h"

namespace lockstep::router {

// A link that has been opened, or else why not.
struct Dialled {
  std::optional<Channel> link;
  Greeting greeting;
  std::string problem;
  bool refused = false;  // Something has answered, and waiting will not make it fit.
};

// Opens a link to the cell at `endpoint`. It blocks, for some seconds at most once `stop` is set.
Dialled dial(const Endpoint& endpoint, const std::string& api_key, const Hello& hello,
             const std::atomic<bool>& stop);

}  // namespace lockstep::router
