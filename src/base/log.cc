#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <array>
#include <memory>
#include <string>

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

}  // namespace

void configure(Level threshold, std::string_view label) {
  logger().set_level(spdlog_level(threshold));
  logger().set_pattern(
      fmt::format("[%Y-%m-%d %H:%M:%S.%e{}{}] %^%l%$: %v", label.empty() ? "" : " ", label));
}

void write(Level level, std::string_view message) {
  std::string line;
  for (const char c : message) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      line += fmt::format("\\x{:02x}", byte);
    } else {
      line += c;
    }
  }
  logger().log(spdlog_level(level), spdlog::string_view_t(line));
}

}  // namespace lockstep::log
