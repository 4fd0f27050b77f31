#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "api/served_model.h"
#include "plan/engine.h"

namespace lockstep {

// /generate without a socket. It belongs to one thread, on which all its callbacks run.
class OfflineFront {
 public:
  // Any of these may be empty. One of the last two is called, once.
  struct Receiver {
    std::function<void(std::string_view text)> on_text;     // What the first sequence has gained.
    std::function<void(const std::string& json)> on_reply;  // The whole reply, on one line.
    std::function<void(const std::string& message)> on_failure;
  };

  // `engine` must outlive this. Destruction cancels the requests that are still open.
  OfflineFront(Engine& engine, ServedModel model);
  ~OfflineFront();

  // Starts a request and returns, at once unless it has a new grammar. Throws an input error where
  // the route would answer 400. The body's "stream" makes no difference. `number` is unique to the
  // request, and decides its seeds if it names none, so a resumed batch draws the same ones.
  void submit(int64_t number, std::string_view body, Receiver receiver);

  // Runs callbacks until no more than `open` requests are left.
  void wait(size_t open = 0);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep
