#include "cluster/child_rank.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <ctime>
#include <new>
#include <sstream>

#include "control/node_messages.h"
#include "control/rank_page.h"

namespace lockstep {
namespace {

// The supervisor empties it with every heartbeat.
constexpr int kOutputPipeBytes = 1 << 18;
// More than this between two heartbeats is work, and not a helper thread's polling.
constexpr int64_t kWorkNanoseconds = 1'000'000;

// Runs between fork and exec, so it makes only async-signal-safe calls.
[[noreturn]] void become_rank(pid_t supervisor, int socket, int page, int output) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != supervisor) _exit(1);
  // These may reach the whole process group, and stopping is the supervisor's decision.
  signal(SIGINT, SIG_IGN);
  signal(SIGTERM, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  // Any descriptor may already have another's final number.
  socket = fcntl(socket, F_DUPFD_CLOEXEC, kRankProgressFd + 1);
  page = fcntl(page, F_DUPFD_CLOEXEC, kRankProgressFd + 1);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  dup2(socket, kRankSocketFd);
  dup2(page, kRankProgressFd);
  close_range(kRankProgressFd + 1, ~0U, 0);
  execl("/proc/self/exe", "lockstep", "rank", nullptr);
  _exit(127);
}

// Of a process's main thread, from /proc.
struct ThreadState {
  char letter = '?';
  int exit_status = 0;  // Set from the moment that it begins to exit.
};

ThreadState state_of(pid_t pid) {
  constexpr int kExitCodeField = 52;
  std::array<char, 1024> buffer{};
  const UniqueFd file(open(fmt::format("/proc/{}/stat", pid).c_str(), O_RDONLY | O_CLOEXEC));
  if (read(file.get(), buffer.data(), buffer.size() - 1) <= 0) return {};
  const char* name_end = std::strrchr(buffer.data(), ')');
  if (name_end == nullptr) return {};
  std::istringstream fields(name_end + 1);
  ThreadState state;
  fields >> state.letter;
  std::string skipped;
  for (int field = 4; field < kExitCodeField; ++field) fields >> skipped;
  fields >> state.exit_status;
  // In a stopped process that field holds the signal that stopped it.
  if (state.letter == 'T' || state.letter == 't') state.exit_status = 0;
  return state;
}

int64_t cpu_nanoseconds_of(pid_t pid) {
  clockid_t clock{};
  timespec time{};
  if (clock_getcpuclockid(pid, &clock) == 0) clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

std::vector<Tally> tallies_of(const RankCounters& vitals, int world_size) {
  std::vector<Tally> tallies;
  for (RankId peer{0}; peer.value < world_size; ++peer.value) {
    const RankCounters::Counters& count = vitals.peers.at(peer.value);
    const Tally tally{peer, count.sent, count.taken, count.expected, count.received};
    if (tally.sent != 0 || tally.expected != 0) tallies.push_back(tally);
  }
  return tallies;
}

}  // namespace

ChildRank::ChildRank(int world_size)
    : world_size_(world_size), page_(SharedMemory::create(sizeof(RankPage))) {
  new (page_.data()) RankPage;
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_errno("cannot connect to a rank");
  }
  channel_.emplace(UniqueFd(ends[0]));
  const UniqueFd socket(ends[1]);
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("cannot connect to a rank");
  output_ = UniqueFd(ends[0]);
  const UniqueFd output(ends[1]);
  fcntl(output_.get(), F_SETFL, O_NONBLOCK);
  fcntl(output_.get(), F_SETPIPE_SZ, kOutputPipeBytes);
  const pid_t supervisor = getpid();
  pid_ = fork();
  if (pid_ < 0) fail_errno("cannot start a rank");
  if (pid_ == 0) become_rank(supervisor, socket.get(), page_.fd(), output.get());
}

void ChildRank::update_state() {
  int status = 0;
  while (!reaped_ && waitpid(pid_, &status, WNOHANG | WUNTRACED | WCONTINUED) == pid_) {
    suspended_ = WIFSTOPPED(status);
    reaped_ = WIFEXITED(status) || WIFSIGNALED(status);
    if (reaped_) wait_status_ = status;
  }
}

Position ChildRank::position() {
  update_state();
  const auto& [progress, vitals, reading] = *static_cast<const RankPage*>(page_.data());
  Position now{.pid = pid_,
               .suspended = suspended_,
               .activity = vitals.activity,
               .step = progress.step,
               .op = progress.op,
               .steps_done = progress.steps_done,
               .bytes_loaded = progress.bytes_loaded,
               .bytes_to_load = progress.bytes_to_load,
               .transfers = vitals.transfers,
               .pulse = vitals.pulse,
               .reading = std::string(reading.data(), strnlen(reading.data(), reading.size()))};
  const bool moved = now.moved_from(last_);
  const bool pulsed = now.pulse != last_.pulse;
  last_ = now;
  if (reaped_) return now;
  const int64_t cpu = cpu_nanoseconds_of(pid_);
  const int64_t used = cpu - std::exchange(last_cpu_nanoseconds_, cpu);
  if (!moved && !pulsed) now.running = is_running(used);
  if (!std::exchange(tallied_, !moved) && !moved) now.tallies = tallies_of(vitals, world_size_);
  return now;
}

bool ChildRank::is_running(int64_t cpu_nanoseconds) {
  const ThreadState state = state_of(pid_);
  // Giving back a GPU can take seconds, and only then does waitpid report the end.
  if (state.exit_status != 0 && (state.letter == 'Z' || channel_->closed())) {
    wait_status_ = state.exit_status;
  }
  return state.letter == 'R' || state.letter == 'D' || cpu_nanoseconds >= kWorkNanoseconds;
}

std::string ChildRank::pass_on_output() {
  std::string tail;
  std::array<char, 1 << 16> block;
  for (int total = 0; total < kOutputPipeBytes;) {
    const ssize_t count = read(output_.get(), block.data(), block.size());
    if (count <= 0) break;
    total += static_cast<int>(count);
    // A log that nobody reads loses lines, and holds up nothing.
    std::ignore = write(STDERR_FILENO, block.data(), count);
    append_to_tail(tail, {block.data(), static_cast<size_t>(count)});
  }
  return tail;
}

std::optional<std::string> ChildRank::ending() {
  update_state();
  if (!wait_status_) return {};
  const int status = *wait_status_;
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

bool ChildRank::gone() {
  update_state();
  return reaped_;
}

void ChildRank::dismiss() {
  shutdown(channel_->fd(), SHUT_WR);
}

void ChildRank::kill() {
  if (!reaped_) ::kill(pid_, SIGKILL);
}

}  // namespace lockstep
