#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <numeric>

#include "router/request_router.h"

namespace lockstep::router::simulation {

using enum CellRole;
using enum CellState;
using LinkState = CellPool::LinkState;

inline constexpr int32_t kVocabulary = 1000;

inline Report report_of(CellState state, int64_t cache_tokens = 4096) {
  return {.status = {.state = state, .epoch = 1, .load = {.cache_tokens = cache_tokens}},
          .limits = {kVocabulary, 8192, cache_tokens}};
}

inline CellDescription description_of(CellRole role, CellState state = kReady) {
  return {.identity = {role, 7000, {{"the weights", "a"}}, {{"--page-size", "16"}}},
          .report = report_of(state)};
}

inline Request counting_from(Token first, int length = 64, int max_tokens = 8) {
  Request request{.prompt = std::vector<Token>(length), .max_tokens = max_tokens};
  std::iota(request.prompt.begin(), request.prompt.end(), first);
  return request;
}

// A RequestRouter with all that it has said. The host of cell N is "cN".
class Rig : public RequestRouter::Actions {
 public:
  struct Sent : Submit {
    int cell = 0;
  };

  explicit Rig(const std::vector<CellRole>& roles, Policy policy = {}, bool greet = true)
      : router(addresses_of(roles), policy, *this) {
    for (int cell = 0; greet && cell < std::ssize(roles); ++cell) {
      router.on_link(cell, description_of(roles[cell]));
    }
    router.act();
  }

  RequestId submit(Request request, std::optional<std::string> grammar = {}) {
    router.submit({next_id_}, std::move(request), std::move(grammar));
    router.act();
    return {next_id_++};
  }

  int cell_for(Request request) {
    submit(std::move(request));
    return sent.back().cell;
  }

  void tell(int cell, FromCell message) {
    router.on_message(cell, std::move(message));
    router.act();
  }

  void answer(const Sent& request, Update update) {
    update.id = request.ticket;
    tell(request.cell, std::vector{std::move(update)});
  }

  void lose(int cell) {
    router.on_loss(cell, LinkState::kUnreachable, "it has gone");
    router.act();
  }

  void greet(int cell, const CellDescription& description) {
    router.on_link(cell, description);
    router.act();
  }

  // Links the cell too, and returns its index.
  int add(const std::string& host, CellRole role) {
    EXPECT_EQ(router.add_cell({{host, 80}, role}), "");
    const int cell = router.pool().find({host, 80}).value();
    greet(cell, description_of(role));
    return cell;
  }

  void remove(const std::string& host) {
    EXPECT_EQ(router.remove_cell({host, 80}), "");
    router.act();
  }

  void wait(double seconds) {
    router.pass_time(seconds, 0);
    router.act();
  }

  CellState state() const { return router.pool().state(); }
  RoutedCell cell(int index) const { return router.pool().cells().at(index); }

  void send(int cell, const ToCell& message) override {
    const ToCell copy = decode_to_cell(encode(message));
    if (const auto* submit = std::get_if<Submit>(&copy)) sent.push_back({*submit, cell});
    if (const auto* cancel = std::get_if<Cancel>(&copy)) cancelled.push_back(cancel->ticket);
    if (const auto* cells = std::get_if<PrefillCells>(&copy)) announced[cell] = cells->addresses;
  }
  void hang_up(int cell) override { hung_up.push_back(cell); }
  void deliver(RequestUpdate update) override { delivered.push_back(std::move(update)); }
  void say(log::Level /*level*/, const std::string& /*text*/) override {}

  std::deque<Sent> sent;
  std::vector<RequestId> cancelled;
  std::map<int, std::vector<std::string>> announced;  // The prefill cells, by decode cell.
  std::vector<int> hung_up;
  std::vector<RequestUpdate> delivered;
  RequestRouter router;

 private:
  static std::vector<CellAddress> addresses_of(const std::vector<CellRole>& roles) {
    std::vector<CellAddress> addresses;
    for (const CellRole role : roles) {
      addresses.push_back({{"c" + std::to_string(addresses.size()), 80}, role});
    }
    return addresses;
  }

  int64_t next_id_ = 0;
};

}  // namespace lockstep::router::simulation
