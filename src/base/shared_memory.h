#pragma once

#include <cstddef>

#include "base/file.h"

namespace lockstep {

// A zeroed mapping that child processes share by inheriting its descriptor. It has no name in
// any file system, so nothing is left behind however the processes end.
class SharedMemory {
 public:
  static SharedMemory create(size_t bytes);
  explicit SharedMemory(UniqueFd fd);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  void* data() const { return data_; }
  int fd() const { return fd_.get(); }

 private:
  UniqueFd fd_;
  size_t bytes_ = 0;
  void* data_ = nullptr;
};

}  // namespace lockstep
