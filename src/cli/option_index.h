#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "config/invocation.h"

namespace lockstep {

// The flags of one command in one dialect, by name.
//
// Launch commands were written for Python's argparse, so it follows that: any unambiguous prefix
// names a flag, and --no-NAME turns a switch off. Underscores count as dashes, and a dot leads to a
// key of a JSON value.
class OptionIndex {
 public:
  struct Match {
    const Option* option = nullptr;  // Null if there is none.
    bool negated = false;
    bool is_json_key = false;  // Then it has a value, even if its row is that of a switch.
    std::string rest;          // Of a key without a row: the part that follows the option's name.
    const Option* root = nullptr;  // Of a key: the flag before the first dot, if that is one.
  };

  OptionIndex(Command command, Dialect dialect);

  // Throws if `name` abbreviates several flags.
  Match match(std::string_view name) const;
  // The flag that a word stands for if it follows none; null if the command has no such.
  const Option* subject() const;
  // What to do about a name that match() does not know.
  std::string advice(std::string_view name) const;

  Dialect dialect() const { return dialect_; }
  const std::vector<const OptionGroup*>& groups() const { return groups_; }

 private:
  const Option* exactly(std::string_view name) const;
  const Option* abbreviated_by(std::string_view name) const;
  Match match_key(std::string_view name) const;

  Command command_;
  Dialect dialect_;
  std::vector<const OptionGroup*> groups_;
  std::map<std::string_view, const Option*> by_name_;
};

// The candidate that `word` is most likely a misspelling of; empty if none is near.
std::string_view nearest(std::string_view word, const std::vector<std::string_view>& candidates);

}  // namespace lockstep
