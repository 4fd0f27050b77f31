#pragma once

#include <span>
#include <string>
#include <vector>

namespace lockstep {

// What the last of `words` could become, by the option tables. They follow the program's name.
std::vector<std::string> completions(std::span<const std::string> words);

}  // namespace lockstep
