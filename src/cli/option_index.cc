#include "cli/option_index.h"

#include <algorithm>
#include <array>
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

std::vector<std::string_view> names_in(const std::vector<const OptionGroup*>& groups) {
  std::vector<std::string_view> names;
  for (const OptionGroup* group : groups) {
    for (const Option& option : group->options) {
      for (const std::string_view name : option.all_names()) names.push_back(name);
    }
  }
  return names;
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
}

const Option* OptionIndex::subject() const {
  if (command_ == Command::kRoute) return nullptr;
  return find(command_ == Command::kStatus ? "--url" : "--model-path");
}

const Option* OptionIndex::find(std::string_view name) const {
  const std::string wanted = with_dashes(name);
  const Option* abbreviated = nullptr;
  std::vector<std::string> meanings;
  for (const OptionGroup* group : groups_) {
    for (const Option& option : group->options) {
      for (const std::string_view candidate : option.all_names()) {
        if (candidate == wanted) return &option;
        if (wanted.size() > 2 && candidate.starts_with(wanted) && abbreviated != &option) {
          abbreviated = &option;
          meanings.emplace_back(candidate);
        }
      }
    }
  }
  if (meanings.size() > 1)
    fail_input("{} could mean {}: write it out", name, join(meanings, " or "));
  return abbreviated;
}

std::string OptionIndex::advice(std::string_view name) const {
  const std::string wanted = with_dashes(name);
  const auto known_to = [&](Command command, Dialect dialect) {
    const std::vector<std::string_view> names = names_in(OptionIndex(command, dialect).groups_);
    return std::find(names.begin(), names.end(), wanted) != names.end();
  };
  for (const Dialect other : {Dialect::kSglang, Dialect::kVllm, Dialect::kTrtllm}) {
    if (known_to(command_, other)) return fmt::format("it belongs to --dialect {}", name_of(other));
  }
  for (const Command other : kCommands) {
    if (known_to(other, dialect_)) return fmt::format("it belongs to lockstep {}", name_of(other));
  }
  const std::string_view guess = nearest(wanted, names_in(groups_));
  if (!guess.empty()) return fmt::format("did you mean {}?", guess);
  return fmt::format("lockstep {} --help lists the flags", name_of(command_));
}

}  // namespace lockstep
