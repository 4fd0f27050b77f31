#include "model/module_list.h"

#include <fmt/core.h>
#include <fnmatch.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "model/tensor_names.h"

namespace lockstep {
namespace {

constexpr std::string_view kExpressionMark = "re:";

// Null if it is malformed.
std::shared_ptr<pcre2_code> compile_expression(std::string_view text) {
  int error = 0;
  PCRE2_SIZE position = 0;
  return {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), PCRE2_ANCHORED,
                        &error, &position, nullptr),
          pcre2_code_free};
}

bool matches_start(const pcre2_code& expression, std::string_view name) {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  return pcre2_match(&expression, reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0,
                     data.get(), nullptr) >= 0;
}

// A dot at either end of `parts` is itself the boundary there.
bool has_parts(std::string_view name, std::string_view parts, bool whole_first, bool whole_last) {
  for (size_t at = name.find(parts); at != std::string_view::npos; at = name.find(parts, at + 1)) {
    const size_t end = at + parts.size();
    const bool begins = at == 0 || name[at - 1] == '.' || parts.starts_with('.');
    const bool ends = end == name.size() || name[end] == '.' || parts.ends_with('.');
    if ((begins || !whole_first) && (ends || !whole_last)) return true;
  }
  return false;
}

// It may name the module, or one that holds it.
bool matches_glob(const std::string& glob, const std::string& module) {
  return fnmatch(glob.c_str(), module.c_str(), 0) == 0 ||
         (!glob.ends_with('*') && fnmatch((glob + ".*").c_str(), module.c_str(), 0) == 0);
}

}  // namespace

ModuleList::ModuleList(const Config& config, std::initializer_list<std::string_view> keys,
                       Syntax syntax)
    : syntax_(syntax) {
  for (const std::string_view key : keys) {
    for (const std::string& entry : config.texts(key)) add(config, key, entry);
  }
}

void ModuleList::add(const Config& config, std::string_view key, const std::string& entry) {
  if (entry.starts_with(kExpressionMark)) {
    expressions_.push_back(
        {compile_expression(entry.substr(kExpressionMark.size())),
         entry.find("(?!") != std::string::npos || entry.find("(?<!") != std::string::npos});
    if (!expressions_.back().code) {
      config.refuse(key, fmt::format("{} is not a regular expression", entry));
    }
  } else if (syntax_ == Syntax::kNames && entry == "Linear") {
    has_everything_ = true;
  } else if (!entry.empty()) {
    entries_.push_back(text_model_name(entry));
  }
}

ModuleList ModuleList::everything() {
  ModuleList list;
  list.has_everything_ = true;
  return list;
}

ModuleList ModuleList::keys_of(const Config& config, std::string_view key) {
  ModuleList list;
  for (const std::string& entry : config.object(key).keys()) list.add(config, key, entry);
  return list;
}

bool ModuleList::matches(const std::string& entry, const std::string& module) const {
  if (syntax_ == Syntax::kNames) return entry == module;
  if (entry.find_first_of("*?[") != std::string::npos) return matches_glob(entry, module);
  const bool whole = syntax_ == Syntax::kParts;
  const bool ends_in_number = entry.back() >= '0' && entry.back() <= '9';
  return has_parts(module, entry, whole, whole || ends_in_number || entry.ends_with("gate"));
}

bool ModuleList::contains(const std::string& module, std::span<const std::string> aliases) const {
  const auto names_it = [&](const std::string& entry) {
    const auto fits = [&](const std::string& name) { return matches(entry, name); };
    return fits(module) || std::ranges::any_of(aliases, fits);
  };
  const auto finds_it = [&](const Expression& expression) {
    const auto fits = [&](std::string_view name) { return matches_start(*expression.code, name); };
    if (fits(module) || fits(std::string(kTextModelPrefix) + module)) return true;
    if (expression.negates) return false;
    const std::string inner = std::string(kTextModelPrefix) + module.substr(module.find('.') + 1);
    return fits(inner) || fits("model." + inner) || std::ranges::any_of(aliases, fits);
  };
  return has_everything_ || std::ranges::any_of(entries_, names_it) ||
         std::ranges::any_of(expressions_, finds_it);
}

}  // namespace lockstep
