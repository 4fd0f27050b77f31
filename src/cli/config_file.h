#pragma once

#include <string>
#include <vector>

namespace lockstep {

struct ConfigEntry {
  std::string key;  // Nested keys are joined by dots.
  std::vector<std::string> words;
  int line = 0;
};

// The scalars and lists of a YAML file, in order; null values are left out. Throws an input error
// that names the file and the line.
std::vector<ConfigEntry> read_config_file(const std::string& path);

}  // namespace lockstep
