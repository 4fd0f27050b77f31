#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace lockstep {

// Owns a file descriptor.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// False for a link that leads nowhere.
bool file_exists(const std::string& path);

// Each throws an error that names the file, or `name`.
std::string read_file(const std::string& path);
std::string read_all(int fd, const std::string& name);
void write_file(const std::string& path, std::string_view content);
void write_all(int fd, std::string_view content, const std::string& name);

// Empty if the variable is not set.
std::string environment(const char* name);

}  // namespace lockstep
