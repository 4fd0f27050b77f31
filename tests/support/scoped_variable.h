#pragma once

#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

namespace lockstep::test {

// Sets an environment variable, or unsets it, until the end of the scope.
class ScopedVariable {
 public:
  explicit ScopedVariable(std::string name, const std::optional<std::string>& value = {})
      : name_(std::move(name)) {
    if (const char* old = std::getenv(name_.c_str())) before_ = old;
    assign(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { assign(before_); }

 private:
  void assign(const std::optional<std::string>& value) const {
    if (value) {
      setenv(name_.c_str(), value->c_str(), 1);
    } else {
      unsetenv(name_.c_str());
    }
  }

  std::string name_;
  std::optional<std::string> before_;
};

}  // namespace lockstep::test
