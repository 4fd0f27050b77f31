#include "fleet/child_cell.h"

#include <csignal>

#include "control/rank_messages.h"

namespace lockstep {
namespace {

constexpr Milliseconds kTimeToStop{15'000};
constexpr Milliseconds kNap{10};
constexpr Milliseconds kTimeToTell{1000};

struct CellReady {
  LOCKSTEP_WIRE_FIELDS()
};

using CellReport = std::variant<uint16_t, CellReady, Fault>;  // The first is its HTTP port.

// Its failure goes to the launcher, so that a mistake that all cells share is told once.
int become_cell(Channel channel, const ChildCell::Body& body) {
  const auto tell = [&](const CellReport& report) { channel.send(wire::encode(report)); };
  Fault fault{ErrorKind::kSystem};
  try {
    return body({[&](int port) { tell(static_cast<uint16_t>(port)); }, [&] { tell(CellReady{}); }});
  } catch (const Error& error) {
    fault = {error.kind(), error.what()};
  } catch (const std::exception& error) {
    fault.message = error.what();
  }
  tell(fault);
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
      failure_.emplace(fault->kind, fault->message);
    } else if (const auto* port = std::get_if<uint16_t>(&report)) {
      port_ = *port;
    } else {
      has_been_ready_ = true;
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
  listen();
  if (!status) return {};
  ended_cleanly_ = *status == 0;
  if (failure_) return failure_;
  return Error(ErrorKind::kPeer, fmt::format("{} {}", name_, describe_ending(*status)));
}

}  // namespace lockstep
