#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// One scalar, list or null in a tree of settings.
struct ConfigEntry {
  std::string key;                 // Nested keys are joined by dots.
  std::vector<std::string> words;  // As written. None for a null or an empty list.
  std::string json;                // The same value, with its type.
  std::string origin;              // As in "flags.yaml, line 3: "; empty on the command line.
  bool is_flag = false;            // Whether `key` is a word of the command line.
};

// Each reads YAML, and so JSON, and gives the entries in order. Each throws an input error that
// names the file and the line, or the flag.
std::vector<ConfigEntry> read_config_file(const std::string& path);
// `text` is the value of `flag`, and the keys begin with `key`.
std::vector<ConfigEntry> read_nested_value(const std::string& key, const std::string& text,
                                           std::string_view flag);

// The JSON for an unquoted word: a number, a boolean, null or a bracketed value if it reads as one,
// and otherwise a string.
std::string json_of_word(const std::string& word);

}  // namespace lockstep
