#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "config/invocation.h"

namespace lockstep {

// The flags of one command in one dialect, by name.
//
// Launch commands were written for Python's argparse, so it follows that: any unambiguous prefix
// names a flag. Underscores count as dashes.
class OptionIndex {
 public:
  OptionIndex(Command command, Dialect dialect);

  // Null if there is none. Throws if `name` abbreviates several.
  const Option* find(std::string_view name) const;
  // The flag that a word stands for if it follows none; null if the command has no such.
  const Option* subject() const;
  // What to do about a name that find() does not know.
  std::string advice(std::string_view name) const;

  const std::vector<const OptionGroup*>& groups() const { return groups_; }

 private:
  Command command_;
  Dialect dialect_;
  std::vector<const OptionGroup*> groups_;
};

// The candidate that `word` is most likely a misspelling of; empty if none is near.
std::string_view nearest(std::string_view word, const std::vector<std::string_view>& candidates);

}  // namespace lockstep
