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

bool has_parts(std::string_view name, std::string_view parts) {
  for (size_t at = name.find(parts); at != std::string_view::npos; at = name.find(parts, at + 1)) {
    const size_t end = at + parts.size();
    if ((at == 0 || name[at - 1] == '.') && (end == name.size() || name[end] == '.')) return true;
  }
  return false;
}

}  // namespace

ModuleList::ModuleList(const Config& config, std::string_view key, Syntax syntax)
    : syntax_(syntax) {
  for (const std::string& entry : config.texts(key)) {
    if (syntax == Syntax::kNamesOrExpressions && entry.starts_with(kExpressionMark)) {
      if (!expressions_.emplace_back(compile_expression(entry.substr(kExpressionMark.size())))) {
        config.refuse(key, fmt::format("{} is not a regular expression", entry));
      }
    } else if (syntax == Syntax::kNamesOrExpressions && entry == "Linear") {
      has_everything_ = true;
    } else {
      entries_.push_back(text_model_name(entry));
    }
  }
}

ModuleList ModuleList::everything() {
  ModuleList list;
  list.has_everything_ = true;
  return list;
}

bool ModuleList::matches(const std::string& entry, const std::string& module) const {
  if (syntax_ == Syntax::kNamesOrExpressions) return entry == module;
  if (syntax_ == Syntax::kGlobs && entry.find_first_of("*?[") != std::string::npos) {
    return fnmatch(entry.c_str(), module.c_str(), 0) == 0;
  }
  return has_parts(module, entry);
}

bool ModuleList::contains(const std::string& module) const {
  const auto names_it = [&](const std::string& entry) { return matches(entry, module); };
  const auto finds_it = [&](const std::shared_ptr<pcre2_code>& expression) {
    return matches_start(*expression, module) ||
           matches_start(*expression, std::string(kTextModelPrefix) + module);
  };
  return has_everything_ || std::ranges::any_of(entries_, names_it) ||
         std::ranges::any_of(expressions_, finds_it);
}

}  // namespace lockstep
