#include "cluster/child_rank.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <new>

#include "control/rank_messages.h"

namespace lockstep {
namespace {

// Runs between fork and exec, so it makes only async-signal-safe calls.
[[noreturn]] void become_rank(pid_t supervisor, int socket, int progress) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != supervisor) _exit(1);
  // Ctrl-C reaches the whole process group, and stopping is the supervisor's decision.
  signal(SIGINT, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  // Either descriptor may already have the other's final number.
  socket = fcntl(socket, F_DUPFD_CLOEXEC, kRankProgressFd + 1);
  progress = fcntl(progress, F_DUPFD_CLOEXEC, kRankProgressFd + 1);
  dup2(socket, kRankSocketFd);
  dup2(progress, kRankProgressFd);
  close_range(kRankProgressFd + 1, ~0U, 0);
  // Libraries print to standard output, which belongs to the supervisor's results.
  dup2(STDERR_FILENO, STDOUT_FILENO);
  execl("/proc/self/exe", "lockstep", "rank", nullptr);
  _exit(127);
}

}  // namespace

ChildRank::ChildRank() : progress_(SharedMemory::create(sysconf(_SC_PAGESIZE))) {
  new (progress_.data()) Progress;
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_errno("cannot connect to a rank");
  }
  channel_.emplace(UniqueFd(ends[0]));
  const UniqueFd theirs(ends[1]);
  const pid_t supervisor = getpid();
  pid_ = fork();
  if (pid_ < 0) fail_errno("cannot start a rank");
  if (pid_ == 0) become_rank(supervisor, theirs.get(), progress_.fd());
}

ChildRank::~ChildRank() {
  kill();
  // A process stuck in a driver cannot be reaped, and must not keep the supervisor from exiting.
  const Clock::time_point start = Clock::now();
  while (!ending() && seconds_since(start) < 10) wait_for({}, Milliseconds(2));
}

void ChildRank::update_state() {
  int status = 0;
  while (!wait_status_ && waitpid(pid_, &status, WNOHANG | WUNTRACED | WCONTINUED) == pid_) {
    suspended_ = WIFSTOPPED(status);
    if (WIFEXITED(status) || WIFSIGNALED(status)) wait_status_ = status;
  }
}

Position ChildRank::position() {
  update_state();
  const auto& progress = *static_cast<const Progress*>(progress_.data());
  return {.pid = pid_,
          .suspended = suspended_,
          .step = progress.step,
          .op = progress.op,
          .steps_done = progress.steps_done,
          .bytes_loaded = progress.bytes_loaded,
          .bytes_to_load = progress.bytes_to_load};
}

std::optional<std::string> ChildRank::ending() {
  update_state();
  if (!wait_status_) return {};
  const int status = *wait_status_;
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

void ChildRank::dismiss() {
  shutdown(channel_->fd(), SHUT_WR);
}

void ChildRank::kill() {
  if (!wait_status_) ::kill(pid_, SIGKILL);
}

}  // namespace lockstep
