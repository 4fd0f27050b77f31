#include "api/grammar/confined.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"

namespace lockstep::grammar {
namespace {

constexpr int kResultFd = 3;
constexpr Milliseconds kNap{2};
// Only a child that gets no processor, or waits for a lock that it inherited, takes this long.
constexpr double kPatienceSeconds = 600;

void limit(int resource, int64_t value) {
  const rlimit both{static_cast<rlim_t>(value), static_cast<rlim_t>(value)};
  setrlimit(resource, &both);
}

[[noreturn]] void become_child(const std::function<std::string()>& work, const Confinement& limits,
                               int result_fd) {
  try {
    // Holding the server's sockets open would hide its hang-ups from their peers.
    dup2(result_fd, kResultFd);
    close_range(kResultFd + 1, ~0U, 0);
    const int64_t pages_mapped = std::stoll(read_file("/proc/self/statm"));
    limit(RLIMIT_AS, pages_mapped * sysconf(_SC_PAGESIZE) + limits.memory_bytes);
    limit(RLIMIT_CPU, limits.cpu_seconds);
    limit(RLIMIT_CORE, 0);
    write_all(kResultFd, work(), "the result");
    _exit(0);
  } catch (...) {
    _exit(1);
  }
}

}  // namespace

std::optional<std::string> run_confined(const std::function<std::string()>& work,
                                        const Confinement& limits, const std::atomic<bool>& stop) {
  const UniqueFd result(memfd_create("lockstep-grammar", MFD_CLOEXEC));
  const pid_t child = result.valid() ? fork() : -1;
  if (child < 0) fail_errno("cannot start a process to compile a grammar");
  if (child == 0) become_child(work, limits, result.get());

  const Clock::time_point start = Clock::now();
  int status = -1;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (stop || seconds_since(start) > kPatienceSeconds) {
      kill(child, SIGKILL);
      waitpid(child, nullptr, 0);
      fail(ErrorKind::kSystem, "the server is stopping, or too busy to compile a grammar");
    }
    std::this_thread::sleep_for(kNap);
  }
  if (status != 0) return std::nullopt;
  lseek(result.get(), 0, SEEK_SET);
  return read_all(result.get(), "a compiled grammar");
}

}  // namespace lockstep::grammar
