#include "base/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "base/error.h"

namespace lockstep {

UniqueFd::~UniqueFd() {
  if (fd_ >= 0) close(fd_);
}

bool file_exists(const std::string& path) {
  return access(path.c_str(), F_OK) == 0;
}

std::string read_file(const std::string& path) {
  const std::string action = "cannot read " + path;
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) fail_errno(action, ErrorKind::kInput);
  std::string content;
  std::array<char, 1 << 16> block;
  while (const ssize_t count = read(file.get(), block.data(), block.size())) {
    if (count > 0) {
      content.append(block.data(), count);
    } else if (errno != EINTR) {
      fail_errno(action, ErrorKind::kInput);
    }
  }
  return content;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace lockstep
