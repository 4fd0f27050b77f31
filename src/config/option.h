#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "base/strings.h"
#include "config/settings.h"

namespace lockstep {

// What lockstep does with a flag. None is dropped silently.
enum class FlagStatus : uint8_t { kHonoured, kTranslated, kNoEffect, kRefused };

std::string_view name_of(FlagStatus status);

struct Option;

// How an argument gives the value of a JSON flag, or a part of it.
enum class JsonPart : uint8_t {
  kWhole,
  kKey,         // From within a whole value, a config file or --set.
  kDottedFlag,  // --a-config.key, on the command line.
};

// One use of an option, with the words that followed it. The readers throw an input error that
// names the flag, the value and what would do.
struct Argument {
  const Option* option = nullptr;
  std::string name;  // As the user wrote it.
  std::vector<std::string> words;
  FlagStatus status = FlagStatus::kHonoured;  // The option's, unless the value decides otherwise.
  std::string note;
  std::string origin;  // As in "flags.yaml, line 3: ", if it comes from a file.
  mutable std::vector<std::string_view> choices;  // What one_of() last allowed, for completion.
  const Option* json_flag = nullptr;              // The one that it is, or is a key of; or null.
  JsonPart json_part = JsonPart::kWhole;
  bool replaced = false;  // By another value of that flag.

  std::string text() const;  // The words, joined by spaces.
  bool on() const;           // True without a word; otherwise true or false.
  // A whole number that may have one of the dialect's suffixes, as in 32k.
  int64_t size(Dialect dialect, int64_t least, int64_t most = kMostCount) const;
  int64_t integer(int64_t least, int64_t most) const;
  int count(int least = 1) const { return static_cast<int>(integer(least, kMostCount)); }
  std::vector<int> counts() const;  // Separated by spaces or commas.
  double number(double least, double most) const;
  // The one of `allowed`, which are in lower case, that the word spells in any case.
  std::string one_of(std::initializer_list<std::string_view> allowed) const;
  std::string json_object() const;  // The text, once it is known to be one.

  void report(FlagStatus outcome, std::string reason);

  static constexpr int kMostCount = 1 << 30;
};

// A flag, a key of a config file, or an environment variable.
struct Option {
  using Apply = void (*)(Settings&, Argument&);

  std::string_view names;  // Separated by spaces; the first is the main one.
  // Stands for the value in help. Empty for a switch. With "..." it is several words, and in
  // brackets it may be left out.
  std::string_view value;
  std::string_view help;  // What it does, or else why it does not.
  Apply apply = nullptr;
  FlagStatus status = FlagStatus::kHonoured;
  // Of a refused option: the values, separated by "|", that ask for what lockstep does anyway.
  std::string_view harmless = {};
  // It builds on other settings, so only its last use is applied, and after all other options.
  bool deferred = false;
  // Its value is a JSON object whose keys have rows, as in --a-config.key. Then `status` and `help`
  // are those of any other key.
  bool keyed = false;

  bool is_switch() const { return value.empty(); }
  bool takes_several() const { return value.find("...") != std::string_view::npos; }
  bool needs_value() const { return !is_switch() && !value.starts_with('['); }
  // These two decide how the rest is read.
  bool is_read_first() const { return main_name() == "--dialect" || main_name() == "--config"; }
  std::string_view main_name() const { return names.substr(0, names.find(' ')); }
  std::vector<std::string_view> all_names() const;
};

// Options that belong together in help.
struct OptionGroup {
  std::string_view title;
  bool cell_wide = false;  // Whether nodes that give one of them must agree with node 0.
  std::vector<Option> options;
};

constexpr Option no_effect(std::string_view names, std::string_view value, std::string_view why) {
  return {names, value, why, nullptr, FlagStatus::kNoEffect};
}

constexpr Option refused(std::string_view names, std::string_view value, std::string_view why) {
  return {names, value, why, nullptr, FlagStatus::kRefused};
}

constexpr Option deferred(Option option) {
  option.deferred = true;
  return option;
}

constexpr Option keyed(Option option) {
  option.keyed = true;
  return option;
}

}  // namespace lockstep
