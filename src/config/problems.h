#pragma once

#include <string>
#include <vector>

#include "base/error.h"

namespace lockstep {

// Collects input errors, so that one message can name all that is wrong with a command.
class Problems {
 public:
  void add(std::string message);  // A repeat is dropped.

  // Runs `step`, and collects the input error that it throws, after `prefix`. Returns whether there
  // was none.
  template <class Step>
  bool check(const Step& step, const std::string& prefix = "") {
    try {
      step();
      return true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInput) throw;
      add(prefix + error.what());
      return false;
    }
  }

  const std::vector<std::string>& messages() const { return messages_; }
  void throw_if_any() const;

 private:
  std::vector<std::string> messages_;
};

}  // namespace lockstep
