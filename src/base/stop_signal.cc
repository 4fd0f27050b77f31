#include "base/stop_signal.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"

namespace lockstep {
namespace {

sigset_t stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  return signals;
}

}  // namespace

StopSignal::StopSignal() {
  const sigset_t signals = stop_signals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  fd_ = UniqueFd(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!fd_.valid()) fail_errno("cannot watch for signals");
}

StopSignal::Wish StopSignal::wish() {
  signalfd_siginfo signal;
  while (read(fd_.get(), &signal, sizeof(signal)) > 0) {
    if (signal.ssi_code != SI_QUEUE) ++terminations_;
    const bool urgent = signal.ssi_signo == SIGINT || terminations_ > 1;
    wish_ = std::max(wish_, urgent ? Wish::kStop : Wish::kFinish);
  }
  return wish_;
}

void StopSignal::relay(Wish wish, pid_t child) {
  if (wish != Wish::kNone) sigqueue(child, wish == Wish::kStop ? SIGINT : SIGTERM, {});
}

void StopSignal::unblock() {
  const sigset_t signals = stop_signals();
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
}

}  // namespace lockstep
