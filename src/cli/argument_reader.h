#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/config_file.h"
#include "cli/option_index.h"
#include "config/problems.h"

namespace lockstep {

// Turns variables, config entries and command-line words into Arguments, in the order of the calls.
// The keys of a JSON value that has rows in the tables become Arguments of their own.
class ArgumentReader {
 public:
  // What cannot be read is left out, and named in `problems`.
  ArgumentReader(const OptionIndex& index, Problems& problems)
      : index_(index), problems_(problems) {}

  void read_variables(std::span<const std::string> environment);  // "NAME=value" each.
  // `flag` is the name to look up. The entry's key is the one that the user wrote.
  void read_entry(const std::string& flag, const ConfigEntry& entry);
  void read_words(std::span<const std::string> words);

  std::vector<Argument> take() { return std::move(arguments_); }

 private:
  using Word = std::span<const std::string>::iterator;

  Word read_flag(Word word, Word end);
  void add(const std::string& flag, const ConfigEntry& entry);
  void merge_key(const OptionIndex::Match& match, const ConfigEntry& entry);
  void add_subject(std::vector<std::string> loose, size_t first);

  const OptionIndex& index_;
  Problems& problems_;
  std::vector<Argument> arguments_;
};

}  // namespace lockstep
