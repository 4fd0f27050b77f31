#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>

#include "base/channel.h"

namespace lockstep::preflight {

// Absent if the channel closes or the deadline passes first.
std::optional<std::string> next_message(Channel& channel, Clock::time_point deadline);

// A forked copy of this process, for work that may hang or crash. It dies with this object, and
// with the thread that made it.
class Child {
 public:
  // The child's end of the connection.
  class Parent {
   public:
    explicit Parent(UniqueFd socket) : channel_(std::move(socket)) {}
    void send(const std::string& message);
    std::string receive();  // Unbounded: the parent keeps the time.

   private:
    friend Child;
    Channel channel_;
  };

  // `name` is for messages, as in "the CUDA driver".
  Child(std::string name, const std::function<void(Parent&)>& work);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  void send(const std::string& message);
  // Throws a system error if the work has thrown, or the child has ended, or `limit` has passed
  // since `start`.
  std::string receive(Milliseconds limit, Clock::time_point start = Clock::now());

 private:
  bool reaped_within(Milliseconds limit);

  std::string name_;
  pid_t pid_ = -1;
  std::optional<int> wait_status_;
  std::optional<Channel> channel_;
};

// The result of `work` in a Child. Throws as Child::receive does.
std::string run_in_child(const std::string& name, Milliseconds limit,
                         const std::function<std::string()>& work);

}  // namespace lockstep::preflight
