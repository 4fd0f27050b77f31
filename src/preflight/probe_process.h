#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/child_process.h"

namespace lockstep::preflight {

// Absent if the channel closes or the deadline passes first.
std::optional<std::string> next_message(Channel& channel, Clock::time_point deadline);

// Work that may hang or crash, such as a call into a driver, in a process of its own.
class ProbeProcess {
 public:
  // The child's end of the connection.
  class Parent {
   public:
    explicit Parent(UniqueFd socket) : channel_(std::move(socket)) {}
    void send(const std::string& message);
    std::string receive();  // Unbounded: the parent keeps the time.

   private:
    friend ProbeProcess;
    Channel channel_;
  };

  // `name` is for messages, as in "the CUDA driver".
  ProbeProcess(std::string name, const std::function<void(Parent&)>& work);

  void send(const std::string& message);
  // Throws a system error if the work has thrown, or the child has ended, or `limit` has passed
  // since `start`.
  std::string receive(Milliseconds limit, Clock::time_point start = Clock::now());

 private:
  std::string name_;
  ChildProcess process_;
};

// The result of `work` in a ProbeProcess. Throws as ProbeProcess::receive does.
std::string run_isolated(const std::string& name, Milliseconds limit,
                         const std::function<std::string()>& work);

}  // namespace lockstep::preflight
