#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/stop_signal.h"
#include "base/waking_time.h"
#include "plan/mailbox.h"
#include "router/cell_dialer.h"
#include "router/front_config.h"
#include "router/request_router.h"

namespace lockstep::router {

struct RouterSpec {
  std::vector<CellAddress> cells;
  Policy policy;
  Credentials credentials;
  std::string build;
};

// They run on the router's thread, and what they throw ends it.
struct RouterHooks {
  // Once, when the first cell has told its model. From then on, the front must use this engine.
  std::function<void(Engine&, const FrontConfig&)> on_model;
  std::function<void()> on_ready;  // The first time only.
  // Several times a second, until the router drains. May be empty.
  std::function<void(const std::vector<RoutedCell>&)> on_watch;
};

// One loop that connects a RequestRouter to the clock, the links and a front. It decides nothing.
class Router : private RequestRouter::Actions {
 public:
  // `stop` outlives it.
  Router(RouterSpec spec, StopSignal& stop, RouterHooks hooks);

  // Any thread may use these four. The engine only tells the router's state.
  Engine& engine_without_model() { return early_mailbox_; }
  std::vector<RoutedCell> cells() const;
  int64_t serving_cells() const { return serving_cells_; }  // At least 1.
  // Waits for the router's next turn, after which cells() shows the change. Throws an input error
  // for a malformed URL, and a peer error if there is no turn for some seconds.
  CellChangeOutcome change_cells(const CellChange& change);

  // Serves until a signal. Every request has ended when it returns or throws.
  void run();

 private:
  struct CellLink {
    std::optional<Channel> link;
    std::unique_ptr<Dialer> dialer;
    Clock::time_point next_dial;
    std::string front_config;  // Kept until the reference is chosen.
  };

  struct PendingChange {
    Endpoint endpoint;
    std::optional<CellRole> add_as;
    std::optional<std::string> refusal;  // Set, if only to nothing, once it has been handled.
  };

  bool turn();
  void apply_changes();
  void publish_cells();  // With mutex_ held.
  void read_mailbox();
  void keep_dialing(int cell);
  void listen_to(int cell);
  void adopt_model(int cell);
  void publish();
  void publish_load();
  void sleep();
  void close(const std::string& reason);

  void send(int cell, const ToCell& message) override;
  void hang_up(int cell) override;
  void deliver(RequestUpdate update) override;
  void say(log::Level level, const std::string& text) override { log::write(level, text); }

  RouterSpec spec_;
  StopSignal& stop_;
  RouterHooks hooks_;
  RequestRouter request_router_;
  Mailbox early_mailbox_{RequestLimits()};
  std::optional<Mailbox> mailbox_;
  std::unordered_map<RequestId, Engine::Sink> sinks_;
  std::vector<CellLink> links_;
  std::optional<Clock::time_point> drain_start_;
  Stopwatch stopwatch_;
  bool behind_ = false;  // A link may hold messages that have been read from its socket.
  CellState published_state_ = CellState::kStarting;
  LoadStatus published_load_;
  Clock::time_point published_at_;

  std::atomic<int64_t> serving_cells_ = 1;
  std::condition_variable changes_handled_;
  mutable std::mutex mutex_;  // Guards the next two.
  std::vector<RoutedCell> cells_;
  std::vector<PendingChange*> changes_;  // Each lives on the stack of a thread that waits for it.
};

}  // namespace lockstep::router
