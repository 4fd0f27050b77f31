#include "cli/argument_reader.h"

#include <algorithm>
#include <cctype>

#include "base/json.h"
#include "base/list.h"
#include "cli/options/tables.h"

namespace lockstep {
namespace {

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

Argument use_of(const OptionIndex::Match& match, const ConfigEntry& entry) {
  Argument argument = use_of(*match.option, entry.key, entry.words);
  const Option* flag = match.root != nullptr ? match.root : match.option;
  if (flag->value == "JSON") argument.json_flag = flag;
  if (match.is_json_key)
    argument.json_part = entry.is_flag ? JsonPart::kDottedFlag : JsonPart::kKey;
  return argument;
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

// How many words may follow the flag.
size_t most_words(const OptionIndex::Match& match) {
  if (match.option == nullptr) return SIZE_MAX;  // They would each be one more problem.
  if (match.option->takes_several()) return SIZE_MAX;
  return match.option->is_switch() && !match.is_json_key ? 0 : 1;
}

}  // namespace

void ArgumentReader::read_variables(std::span<const std::string> environment) {
  for (const std::string& entry : environment) {
    const size_t equals = entry.find('=');
    if (equals == std::string::npos || equals + 1 == entry.size()) continue;
    const std::string name = entry.substr(0, equals);
    if (const Option* option = find_variable(name)) {
      arguments_.push_back(use_of(*option, name, {entry.substr(equals + 1)}));
    }
  }
}

void ArgumentReader::read_entry(const std::string& flag, const ConfigEntry& entry) {
  problems_.check(
      [&] {
        const OptionIndex::Match match = index_.match(flag);
        if (match.option != nullptr && match.option->is_read_first()) {
          fail_input("give {} on the command line", flag);
        }
        const bool merged = !match.rest.empty() && match.option->apply != nullptr;
        if (!entry.words.empty() || merged) return add(flag, entry);
        if (match.option == nullptr) return;
        Argument& empty = arguments_.emplace_back(use_of(match, entry));
        if (match.option->value != "null") {
          empty.report(FlagStatus::kNoEffect, "it is empty, which leaves the default");
        }
      },
      entry.origin);
}

void ArgumentReader::read_words(std::span<const std::string> words) {
  const size_t first = arguments_.size();
  std::vector<std::string> loose;
  for (auto word = words.begin(); word != words.end();) {
    if (is_flag(*word)) {
      word = read_flag(word, words.end());
    } else {
      loose.push_back(*word++);
    }
  }
  add_subject(std::move(loose), first);
}

ArgumentReader::Word ArgumentReader::read_flag(Word word, Word end) {
  // vLLM's optimization level is written as a compiler's: -O3.
  const bool level = word->size() == 3 && word->starts_with("-O");
  const size_t name_end = level ? 2 : word->find('=');
  ConfigEntry entry{.key = word->substr(0, name_end), .is_flag = true};
  if (name_end != std::string::npos) entry.words = {word->substr(name_end + (level ? 0 : 1))};
  OptionIndex::Match match;
  const bool unambiguous = problems_.check([&] { match = index_.match(entry.key); });
  const size_t most = most_words(match);
  for (++word; word != end && entry.words.size() < most && !is_flag(*word); ++word) {
    entry.words.push_back(*word);
  }
  if (!unambiguous) return word;
  problems_.check([&] {
    if (entry.words.empty() && match.option != nullptr && match.option->needs_value()) {
      fail_input("{0} needs a value: {0} {1}", entry.key, match.option->value);
    }
    if (!match.rest.empty()) entry.json = json_of_word(join(entry.words, " "));
    add(entry.key, entry);
  });
  return word;
}

void ArgumentReader::add(const std::string& flag, const ConfigEntry& entry) {
  const OptionIndex::Match match = index_.match(flag);
  if (match.option == nullptr) {
    fail_input("unknown {} {}: {}", entry.key.starts_with('-') ? "flag" : "key", entry.key,
               index_.advice(flag));
  }
  const Option& option = *match.option;
  if (!match.rest.empty() && option.apply != nullptr) return merge_key(match, entry);
  if (entry.words.size() > 1 && !option.takes_several() && option.apply != nullptr) {
    fail_input("{} takes one value, not a list", entry.key);
  }
  Argument argument = use_of(match, entry);
  argument.origin = entry.origin;
  if (match.negated) argument.words = {argument.on() ? "false" : "true"};
  const std::string text = argument.text();
  const bool has_keys = option.keyed && match.rest.empty() && text.find('{') != std::string::npos;
  if (has_keys) {  // Each key becomes an Argument, with its own value and status.
    argument.words.clear();
    argument.report(FlagStatus::kHonoured, "");
  }
  arguments_.push_back(std::move(argument));
  if (has_keys) {
    for (const ConfigEntry& key : read_nested_value(entry.key, text, entry.key)) {
      read_entry(std::string(option.main_name()) + key.key.substr(entry.key.size()), key);
    }
  } else if (option.main_name() == "--set") {
    const size_t equals = text.find('=');
    if (equals == std::string::npos) fail_input("--set is '{}': it must be KEY=VALUE", text);
    for (const ConfigEntry& key :
         read_nested_value(text.substr(0, equals), text.substr(equals + 1), "--set")) {
      read_entry("--" + key.key, key);
    }
  }
}

// Puts one key into the JSON object of an option that is read whole, such as --hf-overrides.
// vLLM's dotted flags make an object of their own.
void ArgumentReader::merge_key(const OptionIndex::Match& match, const ConfigEntry& entry) {
  const bool apart = entry.is_flag && index_.dialect() == Dialect::kVllm;
  const auto earlier =
      std::find_if(arguments_.rbegin(), arguments_.rend(), [&](const Argument& any) {
        return any.option == match.option && (!apart || any.json_part == JsonPart::kDottedFlag);
      });
  const ConfigEntry empty{.key = entry.key.substr(0, entry.key.size() - match.rest.size() - 1),
                          .words = {"{}"},
                          .is_flag = entry.is_flag};
  Argument& whole =
      earlier != arguments_.rend() ? *earlier : arguments_.emplace_back(use_of(match, empty));
  Json object = parse_json(whole.json_object(), whole.name);
  Json* place = &object;
  for (const std::string_view key : split_words(match.rest, ".")) {
    if (!place->is_object()) *place = Json::object();
    place = &(*place)[std::string(key)];
  }
  *place = parse_json(entry.json, entry.key);
  whole.words = {dump_json(object)};
}

// One loose word is the command's subject, unless a flag names it. The command line's arguments
// begin at `first`.
void ArgumentReader::add_subject(std::vector<std::string> loose, size_t first) {
  const Option* subject = index_.subject();
  const auto named_from = [&](size_t begin) {
    return std::ranges::count(std::span(arguments_).subspan(begin), subject, &Argument::option) > 0;
  };
  // In `--api-key KEY MODEL`, a flag that takes several words has taken the subject too.
  for (size_t i = arguments_.size(); i-- > first && loose.empty() && subject != nullptr;) {
    Argument& argument = arguments_[i];
    const std::string_view value = argument.option->value;
    if ((value == "KEY..." || value == "NAME...") && argument.words.size() > 1 && !named_from(0)) {
      loose.push_back(argument.words.back());
      argument.words.pop_back();
    }
  }
  for (const std::string& word : loose) {
    if (subject == nullptr || named_from(first)) {
      problems_.add(fmt::format("'{}' follows no flag that takes it", word));
    } else {
      arguments_.insert(arguments_.begin() + static_cast<std::ptrdiff_t>(first),
                        use_of(*subject, std::string(subject->main_name()), {word}));
    }
  }
}

}  // namespace lockstep
