#include "backend/cpu/system_files.h"

#include <cstdlib>
#include <fstream>

namespace lockstep::cpu {

std::optional<std::string> text_after(const std::string& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t at = line.insert(0, "\n").find(key);
    if (at != std::string::npos) return line.substr(at + key.size());
  }
  return std::nullopt;
}

std::optional<int64_t> number_after(const std::string& path, std::string_view key) {
  const std::string text = text_after(path, key).value_or("");
  char* end = nullptr;
  const int64_t number = std::strtoll(text.c_str(), &end, 10);
  return end == text.c_str() ? std::nullopt : std::optional(number);
}

std::vector<std::string> group_folders(const std::string& root, std::string_view membership,
                                       const std::string& mount) {
  const std::string top = root + mount;
  std::string group = text_after(root + "/proc/self/cgroup", membership).value_or("");
  std::vector<std::string> folders{top + group};
  while (group.find('/') != std::string::npos) {
    group.resize(group.rfind('/'));
    folders.push_back(top + group);
  }
  return folders;
}

}  // namespace lockstep::cpu
