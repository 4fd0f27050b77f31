#include "cli/option_index.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/list.h"
#include "cli/options/tables.h"

namespace lockstep {
namespace {

std::string with_dashes(std::string_view name) {
  std::string text(name);
  std::replace(text.begin(), text.end(), '_', '-');
  return text;
}

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : from) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replace = diagonal + (c == to[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string_view nearest(std::string_view word, const std::vector<std::string_view>& candidates) {
  std::string_view best;
  size_t best_distance = std::max<size_t>(word.size() / 3, 2) + 1;
  for (const std::string_view candidate : candidates) {
    const size_t distance = edit_distance(word, candidate);
    if (distance < best_distance) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best;
}

OptionIndex::OptionIndex(Command command, Dialect dialect) : command_(command), dialect_(dialect) {
  for (const options::Groups* groups :
       {&options::of_command(command), &options::common(), &options::of_dialect(dialect)}) {
    for (const OptionGroup& group : *groups) groups_.push_back(&group);
    if (!describes_a_cell(command)) break;
  }
  // Of two rows with one name, the earlier counts.
  for (const OptionGroup* group : groups_) {
    for (const Option& option : group->options) {
      for (const std::string_view name : option.all_names()) by_name_.emplace(name, &option);
    }
  }
}

const Option* OptionIndex::subject() const {
  if (command_ == Command::kRoute) return nullptr;
  return exactly(command_ == Command::kStatus ? "--url" : "--model-path");
}

const Option* OptionIndex::exactly(std::string_view name) const {
  const auto found = by_name_.find(with_dashes(name));
  return found == by_name_.end() ? nullptr : found->second;
}

// Flags that act come first, so that the many that do not take no abbreviation from them.
const Option* OptionIndex::abbreviated_by(std::string_view name) const {
  const std::string wanted = with_dashes(name);
  if (wanted.size() <= 2) return nullptr;
  for (const bool only_acting : {true, false}) {
    std::vector<const Option*> options;
    std::vector<std::string> meanings;
    for (const auto& [candidate, option] : by_name_) {
      const bool acts = option->status == FlagStatus::kHonoured;
      if (!candidate.starts_with(wanted) || candidate.find('.') != std::string_view::npos ||
          (only_acting && !acts) || std::ranges::count(options, option) > 0) {
        continue;
      }
      options.push_back(option);
      meanings.emplace_back(candidate);
    }
    if (options.size() == 1) return options.front();
    if (!options.empty())
      fail_input("{} could mean {}: write it out", name, join(meanings, " or "));
  }
  return nullptr;
}

// The row of the key itself, or else that of the innermost object around it.
OptionIndex::Match OptionIndex::match_key(std::string_view name) const {
  const size_t first_dot = name.find('.');
  const Option* root = exactly(name.substr(0, first_dot));
  const std::string full =
      std::string(root != nullptr ? root->main_name() : name.substr(0, first_dot))
          .append(name.substr(first_dot));
  if (const Option* option = exactly(full)) return {option, false, root != nullptr, "", root};
  for (size_t dot = full.rfind('.'); dot != std::string::npos; dot = full.rfind('.', dot - 1)) {
    const Option* outer = exactly(full.substr(0, dot));
    if (outer == nullptr || outer->is_switch()) continue;
    if (outer->status == FlagStatus::kHonoured && outer->value != "JSON") break;
    return {outer, false, true, full.substr(dot + 1), root};
  }
  return {};
}

OptionIndex::Match OptionIndex::match(std::string_view name) const {
  if (name.find('.') != std::string_view::npos) return match_key(name);
  if (const Option* option = exactly(name)) return {option};
  constexpr std::string_view kNo = "--no-";
  if (with_dashes(name).starts_with(kNo)) {
    const Option* option = exactly("--" + std::string(name.substr(kNo.size())));
    if (option != nullptr && option->is_switch()) return {option, true};
  }
  return {abbreviated_by(name)};
}

std::string OptionIndex::advice(std::string_view name) const {
  for (const Dialect other : {Dialect::kSglang, Dialect::kVllm, Dialect::kTrtllm}) {
    if (OptionIndex(command_, other).exactly(name) == nullptr) continue;
    return fmt::format("it belongs to --dialect {}", name_of(other));
  }
  for (const Command other : kCommands) {
    if (OptionIndex(other, dialect_).exactly(name) == nullptr) continue;
    return fmt::format("it belongs to lockstep {}", name_of(other));
  }
  std::vector<std::string_view> names;
  names.reserve(by_name_.size());
  for (const auto& [known, option] : by_name_) names.push_back(known);
  const std::string_view guess = nearest(lower_case(with_dashes(name)), names);
  if (!guess.empty()) return fmt::format("did you mean {}?", guess);
  return fmt::format("lockstep {} --help lists the flags", name_of(command_));
}

}  // namespace lockstep
