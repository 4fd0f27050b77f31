#include "cli/parser.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <set>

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

// The keys outside any section, then those of `section`.
void read_config(const std::vector<ConfigEntry>& entries, const Section& section,
                 ArgumentReader& reader) {
  for (const ConfigEntry& entry : entries) {
    const auto holds = [&](const Section& any) { return entry.key.starts_with(any.prefix); };
    if (std::ranges::none_of(kSections, holds)) reader.read_entry("--" + entry.key, entry);
  }
  for (const ConfigEntry& entry : entries) {
    if (!section.prefix.empty() && entry.key.starts_with(section.prefix)) {
      reader.read_entry("--" + entry.key.substr(section.prefix.size()), entry);
    }
  }
}

// Of every --config among `words`, in order.
std::vector<ConfigEntry> read_config_files(const OptionIndex& index,
                                           std::span<const std::string> words, Problems& problems) {
  Problems found_again_later;
  ArgumentReader reader(index, found_again_later);
  reader.read_words(words);
  std::vector<ConfigEntry> entries;
  for (const Argument& flag : reader.take()) {
    if (flag.option->main_name() == "--dialect" && flag.name != "--dialect") {
      fail_input("{} decides what the other flags mean, so write it out as --dialect", flag.name);
    }
    if (flag.option->main_name() != "--config") continue;
    problems.check(
        [&] { std::ranges::move(read_config_file(flag.text()), std::back_inserter(entries)); });
  }
  return entries;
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

// Whether a refused option is turned off, or given a value that asks for nothing.
bool is_harmless(const Argument& argument) {
  const Option& option = *argument.option;
  if (option.is_switch()) return !argument.on();
  const std::string value = lower_case(argument.text());
  if (value == "null" || value == "none" || value == "{}") return true;
  return std::ranges::count(split_words(option.harmless, "|"), value) > 0;
}

// vLLM reads an empty value, or Python's None, as no value. Generated commands are full of them.
bool is_left_unset(const Argument& argument, Dialect dialect) {
  const std::string_view kind = argument.option->value;
  if (dialect != Dialect::kVllm || argument.words.size() != 1) return false;
  return (argument.words[0].empty() || argument.words[0] == "None") &&
         (kind == "N" || kind == "F" || kind == "JSON" || kind == "METHOD" || kind == "VALUE");
}

void apply_one(Settings& settings, Argument& argument) {
  const Option& option = *argument.option;
  if (argument.status == FlagStatus::kNoEffect) return;
  if (is_left_unset(argument, settings.dialect)) {
    argument.report(FlagStatus::kNoEffect, "that value leaves the default");
  } else if (option.apply != nullptr) {
    option.apply(settings, argument);
  } else if (argument.status == FlagStatus::kRefused && is_harmless(argument)) {
    argument.report(FlagStatus::kHonoured, "");
  }
}

// A refused switch may be turned off again by a later argument.
void excuse_overridden(std::vector<Argument>& arguments) {
  for (Argument& argument : arguments) {
    if (argument.status != FlagStatus::kRefused || !argument.option->is_switch()) continue;
    const auto last =
        std::ranges::find(arguments.rbegin(), arguments.rend(), argument.option, &Argument::option);
    if (last->status == FlagStatus::kHonoured) {
      argument.report(FlagStatus::kNoEffect, "a later flag turns it off");
    }
  }
}

// As in argparse, a whole JSON value replaces all before it. vLLM gathers a flag's dotted keys
// into one more value, which it puts after the rest of the command line.
void mark_replaced_json(std::vector<Argument>& arguments, Dialect dialect) {
  const auto comes_last = [&](const Argument& any) {
    return dialect == Dialect::kVllm && any.json_part == JsonPart::kDottedFlag;
  };
  for (Argument& argument : arguments) {
    if (argument.json_flag == nullptr || comes_last(argument)) continue;
    // Its keys follow it as arguments of their own.
    if (argument.json_part == JsonPart::kWhole && argument.option->keyed) continue;
    const auto other = std::ranges::find_if(arguments, [&](const Argument& any) {
      return any.json_flag == argument.json_flag &&
             (comes_last(any) || (any.json_part == JsonPart::kWhole && &any > &argument));
    });
    if (other == arguments.end()) continue;
    argument.replaced = true;
    argument.report(FlagStatus::kNoEffect,
                    comes_last(*other)
                        ? fmt::format("as in vLLM, the dotted keys of {} replace its whole value",
                                      other->json_flag->main_name())
                        : fmt::format("a later {} replaces it", other->name));
  }
}

bool replaces_speculation(const Argument& later, const Argument& earlier) {
  return earlier.option->main_name().starts_with("--speculative-") && !later.option->keyed &&
         !later.replaced && later.option == earlier.option && later.words != earlier.words;
}

// These settings imply each other, so one that is replaced must not be applied at all.
void mark_replaced_speculation(std::vector<Argument>& arguments) {
  for (auto earlier = arguments.begin(); earlier != arguments.end(); ++earlier) {
    if (earlier->status == FlagStatus::kNoEffect) continue;
    const auto later = std::find_if(earlier + 1, arguments.end(), [&](const Argument& any) {
      return replaces_speculation(any, *earlier);
    });
    if (later == arguments.end()) continue;
    earlier->report(FlagStatus::kNoEffect, fmt::format("a later {} replaces it", later->name));
  }
}

// An argument with a bad value is dropped, and named in `problems`.
void apply_all(Invocation& invocation, Problems& problems) {
  std::vector<Argument>& arguments = invocation.arguments;
  for (const bool deferred : {false, true}) {
    for (auto argument = arguments.begin(); argument != arguments.end();) {
      const Option* option = argument->option;
      const auto repeats = [&](const Argument& any) {
        return any.option == option && !any.replaced;
      };
      const bool due = option->deferred == deferred &&
                       !(deferred && std::any_of(argument + 1, arguments.end(), repeats));
      const bool valid = !due || problems.check([&] { apply_one(invocation.settings, *argument); },
                                                argument->origin);
      argument = valid ? argument + 1 : arguments.erase(argument);
    }
  }
}

std::vector<std::pair<std::string, std::string>> cell_wide_values(
    const OptionIndex& index, std::span<const Argument> arguments) {
  std::vector<const OptionGroup*> groups = index.groups();
  for (const OptionGroup& group : options::variables()) groups.push_back(&group);
  std::set<const Option*> cell_wide;
  for (const OptionGroup* group : groups) {
    if (!group->cell_wide) continue;
    for (const Option& option : group->options) cell_wide.insert(&option);
  }
  std::vector<std::pair<std::string, std::string>> values;
  for (const Argument& argument : arguments) {
    if (argument.status == FlagStatus::kNoEffect || !cell_wide.contains(argument.option)) continue;
    const std::string_view name = argument.option->main_name();
    std::erase_if(values, [&](const auto& earlier) { return earlier.first == name; });
    values.emplace_back(
        name, argument.option->is_switch() ? (argument.on() ? "on" : "off") : argument.text());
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
  const std::string name = given.one_of({"sglang", "vllm", "trtllm"});
  return name == "sglang" ? Dialect::kSglang : name == "vllm" ? Dialect::kVllm : Dialect::kTrtllm;
}

std::vector<Invocation> parse_invocations(Command command, std::span<const std::string> words,
                                          std::span<const std::string> environment) {
  const Dialect dialect = dialect_of(words);
  const OptionIndex index(command, dialect);
  Problems in_files;
  const std::vector<ConfigEntry> entries = read_config_files(index, words, in_files);

  std::vector<Invocation> invocations;
  for (const Section& section : sections_in(entries)) {
    Problems problems = in_files;
    ArgumentReader reader(index, problems);
    reader.read_variables(environment);
    read_config(entries, section, reader);
    reader.read_words(words);
    Invocation invocation{.role = std::string(section.name),
                          .settings = {.command = command,
                                       .dialect = dialect,
                                       .layout = {.role = section.role},
                                       .instances = {.in_section = !section.prefix.empty()}},
                          .arguments = reader.take()};
    mark_replaced_json(invocation.arguments, dialect);
    mark_replaced_speculation(invocation.arguments);
    apply_all(invocation, problems);
    excuse_overridden(invocation.arguments);
    invocation.errors = problems.messages();
    invocation.cell_wide_values = cell_wide_values(index, invocation.arguments);
    invocations.push_back(std::move(invocation));
  }
  return invocations;
}

}  // namespace lockstep
