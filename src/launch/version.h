#pragma once

#include <string>

namespace lockstep {

std::string version();
std::string build_name();      // As in "0.1.0 (build 3f9a...)".
std::string version_report();  // For --version and bug reports.

}  // namespace lockstep
