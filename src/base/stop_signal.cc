#include "base/stop_signal.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>

#include "base/error.h"

namespace lockstep {

StopSignal::StopSignal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  fd_ = UniqueFd(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!fd_.valid()) fail_errno("cannot watch for signals");
}

StopSignal::Wish StopSignal::wish() {
  signalfd_siginfo signal;
  while (read(fd_.get(), &signal, sizeof(signal)) > 0) {
    wish_ = wish_ == Wish::kNone && signal.ssi_signo == SIGTERM ? Wish::kFinish : Wish::kStop;
  }
  return wish_;
}

}  // namespace lockstep
