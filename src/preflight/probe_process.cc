#include "preflight/probe_process.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "base/error.h"

namespace lockstep::preflight {
namespace {

// The first byte of a message from the child.
constexpr char kResult = 'R';
constexpr char kError = 'E';

constexpr Milliseconds kFlushLimit{5000};

}  // namespace

std::optional<std::string> next_message(Channel& channel, Clock::time_point deadline) {
  while (true) {
    if (auto message = channel.receive()) return message;
    if (channel.closed() || Clock::now() >= deadline) return {};
    pollfd interest = channel.interest();
    wait_for({&interest, 1}, Milliseconds(50));
  }
}

void ProbeProcess::Parent::send(const std::string& message) {
  channel_.send(kResult + message);
  channel_.flush(kFlushLimit);
}

std::string ProbeProcess::Parent::receive() {
  std::optional<std::string> message = next_message(channel_, Clock::time_point::max());
  if (!message) _exit(0);
  return std::move(*message);
}

ProbeProcess::ProbeProcess(std::string name, const std::function<void(Parent&)>& work)
    : name_(std::move(name)), process_("a process for " + name_, [&](int socket) {
        const rlimit no_core{};
        setrlimit(RLIMIT_CORE, &no_core);
        close_descriptors_except({socket});
        dup2(STDERR_FILENO, STDOUT_FILENO);  // Libraries print there.
        Parent parent{UniqueFd(kFirstKeptFd)};
        try {
          work(parent);
        } catch (const std::exception& error) {
          parent.channel_.send(kError + std::string(error.what()));
          parent.channel_.flush(kFlushLimit);
        }
        return 0;
      }) {}

void ProbeProcess::send(const std::string& message) {
  process_.channel().send(message);
  process_.channel().flush(kFlushLimit);
}

std::string ProbeProcess::receive(Milliseconds limit, Clock::time_point start) {
  if (const std::optional<std::string> message = next_message(process_.channel(), start + limit)) {
    if (message->starts_with(kResult)) return message->substr(1);
    throw Error(ErrorKind::kSystem, message->substr(1));
  }
  const std::optional<int> status =
      process_.channel().closed() ? process_.wait_status(Milliseconds(2000)) : std::nullopt;
  if (!status) {
    fail(ErrorKind::kSystem, "{} did not answer within {:g} s", name_, limit.count() / 1e3);
  }
  if (WIFSIGNALED(*status)) {
    fail(ErrorKind::kSystem, "{} crashed ({})", name_, strsignal(WTERMSIG(*status)));
  }
  fail(ErrorKind::kSystem, "{} {}", name_, describe_ending(*status));
}

std::string run_isolated(const std::string& name, Milliseconds limit,
                         const std::function<std::string()>& work) {
  return ProbeProcess(name, [&](ProbeProcess::Parent& parent) { parent.send(work()); })
      .receive(limit);
}

}  // namespace lockstep::preflight
