#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "base/wire.h"

namespace lockstep::preflight {

// Ascending in gravity.
enum class Status : uint8_t { kNotChecked, kPass, kWarn, kFail };

// The outcome of one check.
struct Finding {
  Status status = Status::kNotChecked;
  std::string detail;  // What was seen, or why nothing could be.
  std::string fix;     // Empty unless it warns or fails.
  std::string check;   // As in "imex".

  LOCKSTEP_WIRE_FIELDS(status, detail, fix, check)
};

inline Finding not_checked(std::string reason) {
  return {Status::kNotChecked, std::move(reason)};
}
inline Finding passed(std::string detail) {
  return {Status::kPass, std::move(detail)};
}
inline Finding warned(std::string detail, std::string fix) {
  return {Status::kWarn, std::move(detail), std::move(fix)};
}
inline Finding failed(std::string detail, std::string fix) {
  return {Status::kFail, std::move(detail), std::move(fix)};
}
inline Finding named(std::string check, Finding finding) {
  finding.check = std::move(check);
  return finding;
}

}  // namespace lockstep::preflight
