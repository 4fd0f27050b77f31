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
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) fail_errno("cannot read " + path, ErrorKind::kInput);
  return read_all(file.get(), path);
}

std::string read_all(int fd, const std::string& name) {
  std::string content;
  std::array<char, 1 << 16> block;
  while (const ssize_t count = read(fd, block.data(), block.size())) {
    if (count > 0) {
      content.append(block.data(), count);
    } else if (errno != EINTR) {
      fail_errno("cannot read " + name, ErrorKind::kInput);
    }
  }
  return content;
}

void write_file(const std::string& path, std::string_view content) {
  const UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file.valid()) fail_errno("cannot write " + path, ErrorKind::kInput);
  write_all(file.get(), content, path);
}

void write_all(int fd, std::string_view content, const std::string& name) {
  while (!content.empty()) {
    const ssize_t count = write(fd, content.data(), content.size());
    if (count >= 0) {
      content.remove_prefix(count);
    } else if (errno != EINTR) {
      fail_errno("cannot write " + name);
    }
  }
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace lockstep
