#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Reads /proc and /sys.
namespace lockstep::cpu {

// The rest of the line after `key`, in which a leading newline matches the start of any line.
// Nothing if there is no such line or file.
std::optional<std::string> text_after(const std::string& path, std::string_view key);
std::optional<int64_t> number_after(const std::string& path, std::string_view key = "");

// The folders of this process's control group and of those above it, which limit it too.
// `membership` is what precedes the group's path in /proc/self/cgroup.
std::vector<std::string> group_folders(const std::string& root, std::string_view membership,
                                       const std::string& mount);

}  // namespace lockstep::cpu
