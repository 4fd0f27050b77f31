#include "cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include "base/error.h"
#include "base/file.h"

namespace lockstep {
namespace {

// Aliases can make a small file describe an endless tree.
constexpr int kMostDepth = 8;
constexpr size_t kMostEntries = 10'000;

struct Flattener {
  const std::string& path;
  std::vector<ConfigEntry> entries;

  void add_map(const YAML::Node& map, const std::string& prefix, int depth) {
    if (depth > kMostDepth || entries.size() > kMostEntries) {
      fail_input("{} is nested too deeply, or too large, for a file of flags", path);
    }
    // What is merged in comes first, so that the map's own keys win.
    if (const YAML::Node merged = map["<<"]) add_merged(merged, prefix, depth);
    for (const auto& item : map) {
      const auto key = item.first.as<std::string>();
      if (key != "<<") add({prefix + key, {}, item.first.Mark().line + 1}, item.second, depth);
    }
  }

  void add_merged(const YAML::Node& merged, const std::string& prefix, int depth) {
    if (!merged.IsMap())
      fail_input("{}, line {}: << must name one map", path, merged.Mark().line + 1);
    add_map(merged, prefix, depth + 1);
  }

  void add(ConfigEntry entry, const YAML::Node& value, int depth) {
    if (value.IsNull()) return;
    if (value.IsMap()) return add_map(value, entry.key + ".", depth + 1);
    if (value.IsScalar()) entry.words.push_back(value.Scalar());
    for (const auto& element : value) {
      if (!element.IsScalar()) {
        fail_input("{}, line {}: {} must be a list of plain values", path, entry.line, entry.key);
      }
      entry.words.push_back(element.Scalar());
    }
    entries.push_back(std::move(entry));
  }
};

}  // namespace

std::vector<ConfigEntry> read_config_file(const std::string& path) {
  try {
    const YAML::Node root = YAML::Load(read_file(path));
    if (root.IsNull()) return {};
    if (!root.IsMap()) fail_input("{} must hold lines of the form 'key: value'", path);
    Flattener flattener{path};
    flattener.add_map(root, "", 0);
    return std::move(flattener.entries);
  } catch (const YAML::Exception& error) {
    fail_input("{}, line {}, is not valid YAML: {}", path, error.mark.line + 1, error.msg);
  }
}

}  // namespace lockstep
