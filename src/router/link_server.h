#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "base/file.h"
#include "net/handshake.h"
#include "plan/identity.h"
#include "plan/prefill_allowlist.h"
#include "router/front_config.h"

namespace lockstep {
class Acceptor;
class Front;
}  // namespace lockstep

namespace lockstep::router {

struct LinkContext;

// What a cell tells its routers, and asks of them.
struct LinkServerOptions {
  std::string build;
  CellIdentity identity;
  Credentials credentials;                          // The cell's.
  std::shared_ptr<PrefillAllowlist> prefill_cells;  // Not null. Routers add theirs.
};

// A cell's end of its links to routers, on a thread of its own. A link is one more route of the
// cell's front, so its requests are admitted, counted and aborted like any others.
class LinkServer {
 public:
  LinkServer();
  // Closes the front, and tells the routers how their requests have ended.
  ~LinkServer();

  // For ServerOptions::accept_link. It may outlive this.
  std::function<void(UniqueFd)> socket_sink() const;
  // `front` outlives this.
  void start(Front& front, LinkServerOptions options, const FrontConfig& front_config);

 private:
  class Inbox;

  void serve(LinkContext& context, Acceptor& acceptor, const std::stop_token& stop);

  std::shared_ptr<Inbox> inbox_;
  Front* front_ = nullptr;
  std::jthread thread_;
};

}  // namespace lockstep::router
