#include "fleet/child_cell.h"

#include <csignal>

#include "control/rank_messages.h"

namespace lockstep {
namespace {

constexpr Milliseconds kTimeToStop{15'000};
constexpr Milliseconds kNap{10};
constexpr Milliseconds kTimeToTell{1000};

using CellReport = std::variant<uint16_t, Fault>;  // Its HTTP port, or why it has failed.

// Its failure goes to the launcher, so that a mistake that all cells share is told once.
int become_cell(Channel channel, const ChildCell::Body& body) {
  Fault fault{ErrorKind::kSystem};
  try {
    return body(
        [&](int port) { channel.send(wire::encode(CellReport(static_cast<uint16_t>(port)))); });
  } catch (const Error& error) {
    fault = {error.kind(), error.what()};
  } catch (const std::exception& error) {
    fault.message = error.what();
  }
  channel.send(wire::encode(CellReport(fault)));
  channel.flush(kTimeToTell);
  return 1;
}

}  // namespace

ChildCell::ChildCell(std::string name, CellRole role, const Body& body)
    : name_(std::move(name)),
      role_(role),
      process_("a cell", [&](int socket) { return become_cell(Channel(UniqueFd(socket)), body); }) {
}

ChildCell::~ChildCell() {
  ask_to_stop();
  process_.wait_status(std::chrono::duration_cast<Milliseconds>(*deadline_ - Clock::now()));
}

void ChildCell::ask_to_stop() {
  if (deadline_) return;
  deadline_ = Clock::now() + kTimeToStop;
  process_.signal(SIGTERM);
}

void ChildCell::listen() {
  while (const std::optional<std::string> message = process_.channel().receive()) {
    const auto report = wire::decode<CellReport>(*message);
    if (const auto* fault = std::get_if<Fault>(&report)) {
      failure_.emplace(fault->kind, fmt::format("{}: {}", name_, fault->message));
    } else {
      port_ = std::get<uint16_t>(report);
    }
  }
}

uint16_t ChildCell::wait_for_port() {
  for (listen(); !port_; listen()) {
    if (const std::optional<Error> error = ending()) throw Error(*error);
    wait_for({}, kNap);
  }
  return *port_;
}

std::optional<Error> ChildCell::ending() {
  const std::optional<int> status = process_.wait_status();
  if (!status) return {};
  listen();
  if (failure_) return failure_;
  return Error(ErrorKind::kPeer, fmt::format("{} {}", name_, describe_ending(*status)));
}

}  // namespace lockstep
