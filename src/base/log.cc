#include "base/log.h"

#include <poll.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "base/strings.h"

namespace lockstep::log {
namespace {

spdlog::level::level_enum spdlog_level(Level level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  return kLevels.at(static_cast<size_t>(level));
}

spdlog::logger& logger() {
  static spdlog::logger instance("", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  return instance;
}

// A pipe that nobody reads must not stop the leader, so lines are dropped while it stays full.
bool has_room() {
  constexpr int kPatienceMs = 500;
  static std::atomic<int64_t> dropped = 0;
  pollfd output{.fd = STDERR_FILENO, .events = POLLOUT};
  if (poll(&output, 1, dropped > 0 ? 0 : kPatienceMs) == 0) {
    ++dropped;
    return false;
  }
  if (const int64_t lines = dropped.exchange(0); lines > 0) {
    logger().warn("{} lines were dropped because nothing read this log", lines);
  }
  return true;
}

}  // namespace

void configure(Level threshold, std::string_view label) {
  logger().set_level(spdlog_level(threshold));
  logger().set_pattern(
      fmt::format("[%Y-%m-%d %H:%M:%S.%e{}{}] %^%l%$: %v", label.empty() ? "" : " ", label));
}

void write(Level level, std::string_view message) {
  if (!logger().should_log(spdlog_level(level)) || !has_room()) return;
  const std::string line = escape_controls(message);
  logger().log(spdlog_level(level), spdlog::string_view_t(line));
}

}  // namespace lockstep::log
