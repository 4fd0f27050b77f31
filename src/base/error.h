#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace lockstep {

enum class ErrorKind : uint8_t {
  kInput,   // A flag, file or request is wrong: exit status 2, or HTTP 400.
  kSystem,  // The machine refused something: memory, a port, a device.
  kPeer,    // Another rank, node or server was lost or did not answer.
};

// An expected failure. Its message names the bad value and the remedy, and is shown as it is.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail_input(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ErrorKind::kInput, fmt::format(format, std::forward<Args>(args)...));
}

// Throws "<action>: <the text of errno>".
[[noreturn]] void fail_errno(const std::string& action, ErrorKind kind = ErrorKind::kSystem);

[[noreturn]] void abort_on_broken_invariant(const char* condition, const char* file, int line);

}  // namespace lockstep

// For invariants, never for input. It stays on in release builds.
#define LOCKSTEP_CHECK(condition)     \
  ((condition) ? static_cast<void>(0) \
               : ::lockstep::abort_on_broken_invariant(#condition, __FILE__, __LINE__))
