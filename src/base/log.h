#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string_view>
#include <utility>

// Log lines go to standard error, one line a call: control characters in a message are escaped.
namespace lockstep::log {

enum class Level : uint8_t { kDebug, kInfo, kWarning, kError };

// `label` names this process on every line, as in "rank 3". It may be empty.
void configure(Level threshold, std::string_view label);
void write(Level level, std::string_view message);

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kDebug, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kWarning, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void error(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kError, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace lockstep::log
