#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace lockstep {

// Inclusive.
struct Bounds {
  double least = 0;
  double most = 0;
};

// Far beyond any model, and small enough that no product of sizes overflows.
inline constexpr Bounds kCount{1, 4096};
inline constexpr Bounds kWidth{1, 1 << 20};
inline constexpr Bounds kPositive{1e-30, 1e30};

// A JSON object whose values are checked as they are read. A null counts as absent, and a key
// without a fallback is required. Errors name the file, the key and the value.
class Config {
 public:
  Config(std::string_view text, std::string file);

  bool has(std::string_view key) const;
  std::vector<std::string> keys() const;  // Those of nulls too.
  bool holds_text(std::string_view key) const;
  bool holds_object(std::string_view key) const;
  // The one of `keys`, which all mean the same, that is set; the first if none is. Throws if two
  // have different values.
  std::string_view spelling(std::initializer_list<std::string_view> keys) const;
  // A copy that also has the keys of `defaults`, a JSON object, that this one lacks. They are for
  // keys whose null means "none", so a null stays.
  Config with_defaults(std::string_view defaults) const;

  int32_t integer(std::string_view key, Bounds bounds, std::optional<int32_t> fallback = {}) const;
  double number(std::string_view key, Bounds bounds, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, std::string_view fallback) const;
  // One of `choices`; the first if absent.
  std::string choice(std::string_view key, std::initializer_list<std::string_view> choices) const;
  // Each of these takes a list, a lone value or nothing.
  std::vector<int64_t> integers(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;
  // Empty if absent.
  Config object(std::string_view key) const;

  // Throws "<file>: <key> is <value>, but <reason>".
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const;

 private:
  const Json* find(std::string_view key) const;
  const Json& require(std::string_view key) const;
  std::vector<const Json*> items(std::string_view key) const;

  std::shared_ptr<const Json> object_;
  std::string file_;
  std::string prefix_;  // The keys that lead here, as in "rope_scaling.".
};

// The text of `config` with each top-level key of `override_args` put in place of its own. The
// text_config of a model that also sees images is first brought to the top level.
std::string override_config(std::string_view config, const std::string& path,
                            std::string_view override_args);

}  // namespace lockstep
