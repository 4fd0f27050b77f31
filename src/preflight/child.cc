#include "preflight/child.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "base/error.h"

namespace lockstep::preflight {
namespace {

// The first byte of a message from the child.
constexpr char kResult = 'R';
constexpr char kError = 'E';

constexpr Milliseconds kFlushLimit{5000};
constexpr int kSocketFd = 3;

// Leaves the child with nothing of its parent's that another process could be waiting on.
UniqueFd detach(pid_t parent, int socket) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  dup2(socket, kSocketFd);
  close_range(kSocketFd + 1, ~0U, 0);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // Libraries print there.
  return UniqueFd(kSocketFd);
}

}  // namespace

std::optional<std::string> next_message(Channel& channel, Clock::time_point deadline) {
  while (true) {
    if (auto message = channel.receive()) return message;
    if (channel.closed() || Clock::now() >= deadline) return {};
    pollfd interest = channel.interest();
    wait_for({&interest, 1}, Milliseconds(50));
  }
}

void Child::Parent::send(const std::string& message) {
  channel_.send(kResult + message);
  channel_.flush(kFlushLimit);
}

std::string Child::Parent::receive() {
  std::optional<std::string> message = next_message(channel_, Clock::time_point::max());
  if (!message) _exit(0);
  return std::move(*message);
}

Child::Child(std::string name, const std::function<void(Parent&)>& work) : name_(std::move(name)) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_errno("cannot connect to a process for " + name_);
  }
  channel_.emplace(UniqueFd(ends[0]));
  const UniqueFd theirs(ends[1]);
  const pid_t own_pid = getpid();
  pid_ = fork();
  if (pid_ < 0) fail_errno("cannot start a process for " + name_);
  if (pid_ > 0) return;

  Parent parent(detach(own_pid, theirs.get()));
  try {
    work(parent);
  } catch (const std::exception& error) {
    parent.channel_.send(kError + std::string(error.what()));
    parent.channel_.flush(kFlushLimit);
  }
  _exit(0);
}

Child::~Child() {
  if (wait_status_) return;
  kill(pid_, SIGKILL);
  // A process that is stuck in a driver cannot be reaped.
  reaped_within(Milliseconds(2000));
}

void Child::send(const std::string& message) {
  channel_->send(message);
  channel_->flush(kFlushLimit);
}

std::string Child::receive(Milliseconds limit, Clock::time_point start) {
  if (const std::optional<std::string> message = next_message(*channel_, start + limit)) {
    if (message->starts_with(kResult)) return message->substr(1);
    throw Error(ErrorKind::kSystem, message->substr(1));
  }
  if (!channel_->closed() || !reaped_within(Milliseconds(2000))) {
    fail(ErrorKind::kSystem, "{} did not answer within {:g} s", name_, limit.count() / 1e3);
  }
  if (WIFSIGNALED(*wait_status_)) {
    fail(ErrorKind::kSystem, "{} crashed ({})", name_, strsignal(WTERMSIG(*wait_status_)));
  }
  fail(ErrorKind::kSystem, "{} exited with status {}", name_, WEXITSTATUS(*wait_status_));
}

bool Child::reaped_within(Milliseconds limit) {
  const Clock::time_point deadline = Clock::now() + limit;
  while (!wait_status_ && Clock::now() < deadline) {
    int status = 0;
    if (waitpid(pid_, &status, WNOHANG) != 0) {
      wait_status_ = status;
    } else {
      wait_for({}, Milliseconds(1));
    }
  }
  return wait_status_.has_value();
}

std::string run_in_child(const std::string& name, Milliseconds limit,
                         const std::function<std::string()>& work) {
  return Child(name, [&](Child::Parent& parent) { parent.send(work()); }).receive(limit);
}

}  // namespace lockstep::preflight
