#include "cli/parser.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "cli/config_file.h"
#include "cli/option_index.h"
#include "cli/options/tables.h"

namespace lockstep {
namespace {

struct Section {
  std::string_view prefix;
  std::string_view name;
  CellRole role = CellRole::kWhole;
};
constexpr std::array kSections = {Section{"context_servers.", "prefill", CellRole::kPrefill},
                                  Section{"generation_servers.", "decode", CellRole::kDecode}};

// As in argparse, a negative number or a phrase that begins with a dash is a value.
bool is_flag(std::string_view word) {
  const std::string_view name = word.substr(0, word.find('='));
  return name.size() > 1 && name[0] == '-' && name.find(' ') == std::string_view::npos &&
         std::isdigit(static_cast<unsigned char>(name[1])) == 0;
}

Argument use_of(const Option& option, std::string name, std::vector<std::string> words) {
  const bool explained = option.status != FlagStatus::kHonoured;
  return {&option, std::move(name), std::move(words), option.status,
          std::string(explained ? option.help : "")};
}

std::vector<Argument> read_words(const OptionIndex& index, std::span<const std::string> words) {
  std::vector<Argument> arguments;
  std::vector<std::string> loose;
  for (auto word = words.begin(); word != words.end();) {
    if (!is_flag(*word)) {
      loose.push_back(*word++);
      continue;
    }
    const size_t equals = word->find('=');
    const std::string name = word->substr(0, equals);
    const Option* option = index.find(name);
    if (option == nullptr) fail_input("unknown flag {}: {}", name, index.advice(name));
    std::vector<std::string> values;
    if (equals != std::string::npos) values.push_back(word->substr(equals + 1));
    const size_t most = option->value.empty()            ? 0
                        : option->value.ends_with("...") ? words.size()
                                                         : 1;
    for (++word; word != words.end() && values.size() < most && !is_flag(*word); ++word) {
      values.push_back(*word);
    }
    if (most > 0 && values.empty())
      fail_input("{} needs a value: {} {}", name, name, option->value);
    arguments.push_back(use_of(*option, name, std::move(values)));
  }
  // One loose word is the command's subject, unless a flag names it.
  const Option* subject = index.subject();
  for (const std::string& word : loose) {
    if (subject == nullptr || std::ranges::count(arguments, subject, &Argument::option) > 0) {
      fail_input("'{}' follows no flag that takes it", word);
    }
    arguments.insert(arguments.begin(),
                     use_of(*subject, std::string(subject->main_name()), {word}));
  }
  return arguments;
}

const Option* find_variable(std::string_view name) {
  for (const OptionGroup& group : options::variables()) {
    for (const Option& option : group.options) {
      for (const std::string_view pattern : option.all_names()) {
        const bool family = pattern.ends_with('*');
        if (family ? name.starts_with(pattern.substr(0, pattern.size() - 1)) : name == pattern) {
          return &option;
        }
      }
    }
  }
  return nullptr;
}

std::vector<Argument> read_variables(std::span<const std::string> environment) {
  std::vector<Argument> arguments;
  for (const std::string& entry : environment) {
    const size_t equals = entry.find('=');
    if (equals == std::string::npos || equals + 1 == entry.size()) continue;
    const std::string name = entry.substr(0, equals);
    if (const Option* option = find_variable(name)) {
      arguments.push_back(use_of(*option, name, {entry.substr(equals + 1)}));
    }
  }
  return arguments;
}

// The keys outside any section, then those of `section`.
void add_config(const OptionIndex& index, const std::string& path,
                const std::vector<ConfigEntry>& entries, const Section& section,
                std::vector<Argument>& arguments) {
  const auto add = [&](const ConfigEntry& entry, size_t prefix) {
    const std::string flag = "--" + entry.key.substr(prefix);
    const Option* option = index.find(flag);
    if (option == nullptr) {
      fail_input("{}, line {}: unknown key {}: {}", path, entry.line, entry.key,
                 index.advice(flag));
    }
    if (option->main_name() == "--dialect" || option->main_name() == "--config") {
      fail_input("{}, line {}: give {} on the command line", path, entry.line, flag);
    }
    arguments.push_back(use_of(*option, entry.key, entry.words));
  };
  for (const ConfigEntry& entry : entries) {
    const auto holds = [&](const Section& any) { return entry.key.starts_with(any.prefix); };
    if (std::none_of(kSections.begin(), kSections.end(), holds)) add(entry, 0);
  }
  for (const ConfigEntry& entry : entries) {
    if (!section.prefix.empty() && entry.key.starts_with(section.prefix)) {
      add(entry, section.prefix.size());
    }
  }
}

std::vector<Section> sections_in(const std::vector<ConfigEntry>& entries) {
  std::vector<Section> found;
  for (const Section& section : kSections) {
    const auto inside = [&](const ConfigEntry& entry) {
      return entry.key.starts_with(section.prefix);
    };
    if (std::any_of(entries.begin(), entries.end(), inside)) found.push_back(section);
  }
  return found.empty() ? std::vector<Section>(1) : found;
}

void apply(Invocation& invocation) {
  for (Argument& argument : invocation.arguments) {
    const Option& option = *argument.option;
    if (option.apply != nullptr) option.apply(invocation.settings, argument);
    // Turning off, or asking for none of, something that we lack is easily done.
    const bool declined = option.value.empty()
                              ? argument.status == FlagStatus::kRefused && !argument.on()
                              : argument.text() == "0" || argument.text() == "null";
    if (argument.status == FlagStatus::kRefused && declined)
      argument.report(FlagStatus::kHonoured, "");
  }
}

bool is_cell_wide(const Option* option, const std::vector<const OptionGroup*>& groups) {
  return std::any_of(groups.begin(), groups.end(), [&](const OptionGroup* group) {
    return group->cell_wide && std::any_of(group->options.begin(), group->options.end(),
                                           [&](const Option& member) { return &member == option; });
  });
}

std::vector<std::pair<std::string, std::string>> cell_wide_values(
    const OptionIndex& index, std::span<const Argument> arguments) {
  std::vector<const OptionGroup*> groups = index.groups();
  for (const OptionGroup& group : options::variables()) groups.push_back(&group);
  std::vector<std::pair<std::string, std::string>> values;
  for (const Argument& argument : arguments) {
    if (argument.status == FlagStatus::kNoEffect || !is_cell_wide(argument.option, groups))
      continue;
    const std::string_view name = argument.option->main_name();
    std::erase_if(values, [&](const auto& earlier) { return earlier.first == name; });
    const bool is_switch = argument.option->value.empty();
    values.emplace_back(name, is_switch ? (argument.on() ? "on" : "off") : argument.text());
  }
  return values;
}

}  // namespace

Dialect dialect_of(std::span<const std::string> words) {
  Argument given{.name = "--dialect", .words = {"sglang"}};
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] == "--dialect" && i + 1 < words.size()) given.words = {words[i + 1]};
    if (words[i].starts_with("--dialect=")) given.words = {words[i].substr(words[i].find('=') + 1)};
  }
  const std::string& name = given.one_of({"sglang", "vllm", "trtllm"});
  return name == "sglang" ? Dialect::kSglang : name == "vllm" ? Dialect::kVllm : Dialect::kTrtllm;
}

std::vector<Invocation> parse_invocations(Command command, std::span<const std::string> words,
                                          std::span<const std::string> environment) {
  const Dialect dialect = dialect_of(words);
  const OptionIndex index(command, dialect);
  const std::vector<Argument> flags = read_words(index, words);
  std::string path;
  for (const Argument& flag : flags) {
    if (flag.option == index.find("--config")) path = flag.text();
    if (flag.option == index.find("--dialect") && flag.name != "--dialect") {
      fail_input("{} decides what the other flags mean, so write it out as --dialect", flag.name);
    }
  }
  const std::vector<ConfigEntry> entries =
      path.empty() ? std::vector<ConfigEntry>() : read_config_file(path);

  std::vector<Invocation> invocations;
  for (const Section& section : sections_in(entries)) {
    Invocation invocation{.role = std::string(section.name),
                          .settings = {.command = command,
                                       .dialect = dialect,
                                       .layout = {.role = section.role},
                                       .instances = {.in_section = !section.prefix.empty()}},
                          .arguments = read_variables(environment)};
    add_config(index, path, entries, section, invocation.arguments);
    invocation.arguments.insert(invocation.arguments.end(), flags.begin(), flags.end());
    apply(invocation);
    invocation.cell_wide_values = cell_wide_values(index, invocation.arguments);
    invocations.push_back(std::move(invocation));
  }
  return invocations;
}

}  // namespace lockstep
