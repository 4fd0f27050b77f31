#include "fleet/child_cell.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "control/rank_messages.h"

namespace lockstep {
namespace {

constexpr double kSecondsToStop = 15;
constexpr Milliseconds kNap{10};
constexpr Milliseconds kTimeToTell{1000};

using News = std::variant<uint16_t, Fault>;

// Its failure goes to the launcher, so that a mistake that all cells share is told once.
[[noreturn]] void become_cell(pid_t launcher, Channel channel, const ChildCell::Body& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(1);
  Fault fault{ErrorKind::kSystem};
  try {
    _exit(body([&](int port) { channel.send(wire::encode(News(static_cast<uint16_t>(port)))); }));
  } catch (const Error& error) {
    fault = {error.kind(), error.what()};
  } catch (const std::exception& error) {
    fault.message = error.what();
  }
  channel.send(wire::encode(News(fault)));
  channel.flush(kTimeToTell);
  _exit(1);
}

}  // namespace

ChildCell::ChildCell(std::string name, CellRole role, const Body& body)
    : name_(std::move(name)), role_(role) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_errno("cannot connect to a cell");
  }
  channel_.emplace(UniqueFd(ends[0]));
  UniqueFd theirs(ends[1]);
  const pid_t launcher = getpid();
  pid_ = fork();
  if (pid_ < 0) fail_errno("cannot start a cell");
  if (pid_ == 0) become_cell(launcher, Channel(std::move(theirs)), body);
}

ChildCell::~ChildCell() {
  ask_to_stop();
  while (!reap(WNOHANG) && seconds_since(*asked_) < kSecondsToStop) wait_for({}, kNap);
  if (wait_status_) return;
  kill(pid_, SIGKILL);
  reap(0);
}

void ChildCell::ask_to_stop() {
  if (asked_) return;
  asked_ = Clock::now();
  if (!wait_status_) kill(pid_, SIGTERM);
}

bool ChildCell::reap(int options) {
  int status = 0;
  if (!wait_status_ && waitpid(pid_, &status, options) == pid_) wait_status_ = status;
  return wait_status_.has_value();
}

void ChildCell::listen() {
  while (const std::optional<std::string> message = channel_->receive()) {
    const auto news = wire::decode<News>(*message);
    if (const auto* fault = std::get_if<Fault>(&news)) {
      failure_.emplace(fault->kind, fmt::format("{}: {}", name_, fault->message));
    } else {
      port_ = std::get<uint16_t>(news);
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
  if (!reap(WNOHANG)) return {};
  listen();
  if (failure_) return failure_;
  const int status = *wait_status_;
  return Error(ErrorKind::kPeer,
               WIFEXITED(status)
                   ? fmt::format("{} has exited with status {}", name_, WEXITSTATUS(status))
                   : fmt::format("{} was killed by signal {} ({})", name_, WTERMSIG(status),
                                 strsignal(WTERMSIG(status))));
}

}  // namespace lockstep
