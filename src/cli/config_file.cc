#include "cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include <array>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/strings.h"

namespace lockstep {
namespace {

// Aliases can make a small file describe an endless tree.
constexpr int kMostDepth = 12;
constexpr int kMostNodes = 100'000;

Json typed(const std::string& word) {
  const std::string lower = lower_case(word);
  if (lower == "true" || lower == "yes" || lower == "on") return true;
  if (lower == "false" || lower == "no" || lower == "off") return false;
  return Json::accept(word) ? parse_json(word, "a value") : Json(word);
}

class Flattener {
 public:
  Flattener(std::string_view source, bool is_file) : source_(source), is_file_(is_file) {}

  std::vector<ConfigEntry> take() { return std::move(entries_); }

  void add(const std::string& key, const YAML::Node& value, const YAML::Mark& mark, int depth) {
    visit(depth);
    if (value.IsMap()) return add_map(key.empty() ? "" : key + ".", value, depth + 1);
    ConfigEntry entry{.key = key, .json = dump_json(to_json(value, depth)), .origin = origin(mark)};
    if (value.IsScalar()) entry.words.push_back(value.Scalar());
    for (const YAML::Node& item : value) {
      entry.words.push_back(item.IsScalar() ? item.Scalar() : dump_json(to_json(item, depth)));
    }
    entries_.push_back(std::move(entry));
  }

 private:
  std::string origin(const YAML::Mark& mark) const {
    return is_file_ ? fmt::format("{}, line {}: ", source_, mark.line + 1) : "";
  }

  void visit(int depth) {
    if (depth > kMostDepth || ++nodes_ > kMostNodes) {
      fail_input("{} is nested too deeply, or too large, for settings", source_);
    }
  }

  void add_map(const std::string& prefix, const YAML::Node& map, int depth) {
    visit(depth);
    // What is merged in comes first, so that the map's own keys win.
    if (const YAML::Node merged = map["<<"]) {
      if (!merged.IsMap()) fail_input("{}<< must name one map", origin(merged.Mark()));
      add_map(prefix, merged, depth + 1);
    }
    for (const auto& item : map) {
      const auto key = item.first.as<std::string>();
      if (key != "<<") add(prefix + key, item.second, item.first.Mark(), depth);
    }
  }

  Json to_json(const YAML::Node& node, int depth) {
    visit(depth);
    if (node.IsNull()) return nullptr;
    const bool quoted = node.Tag() == "!";
    if (node.IsScalar()) return quoted ? Json(node.Scalar()) : typed(node.Scalar());
    Json value = node.IsMap() ? Json::object() : Json::array();
    for (const auto& item : node) {
      if (node.IsMap()) {
        value[item.first.as<std::string>()] = to_json(item.second, depth + 1);
      } else {
        value.push_back(to_json(item, depth + 1));
      }
    }
    return value;
  }

  std::string_view source_;
  bool is_file_;
  int nodes_ = 0;
  std::vector<ConfigEntry> entries_;
};

// yaml-cpp's own messages name none of these causes, which are hard to see in an editor.
std::string_view likely_cause(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kCauses = {
      {{"```", "; remove the lines with ```"},
       {"\n\t", "; indent with spaces, not tabs"},
       {"\xC2\xA0", "; replace its no-break spaces (U+00A0) with plain ones"}}};
  for (const auto& [sign, cause] : kCauses) {
    if (text.find(sign) != std::string_view::npos) return cause;
  }
  const bool only_returns =
      text.find('\r') != std::string_view::npos && text.find('\n') == std::string_view::npos;
  return only_returns ? "; end its lines with LF or CRLF, not CR alone" : "";
}

}  // namespace

std::vector<ConfigEntry> read_config_file(const std::string& path) {
  const std::string text = read_file(path);
  try {
    Flattener flattener(path, true);
    int documents = 0;
    for (const YAML::Node& root : YAML::LoadAll(text)) {
      if (root.IsNull()) continue;
      if (!root.IsMap()) fail_input("{} must hold lines of the form 'key: value'", path);
      if (++documents > 1) {
        fail_input("{}, line {}: a second YAML document begins; remove the --- before it", path,
                   root.Mark().line + 1);
      }
      flattener.add("", root, root.Mark(), 0);
    }
    return flattener.take();
  } catch (const YAML::Exception& error) {
    fail_input("{}, line {}, is not valid YAML: {}{}", path, error.mark.line + 1, error.msg,
               likely_cause(text));
  }
}

std::vector<ConfigEntry> read_nested_value(const std::string& key, const std::string& text,
                                           std::string_view flag) {
  try {
    Flattener flattener(flag, false);
    flattener.add(key, YAML::Load(text), {}, 0);
    return flattener.take();
  } catch (const YAML::Exception& error) {
    fail_input("{} is not valid JSON or YAML: {}", flag, error.msg);
  }
}

std::string json_of_word(const std::string& word) {
  return dump_json(typed(word));
}

}  // namespace lockstep
