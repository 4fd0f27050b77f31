#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "backend/cuda/handles.h"

namespace lockstep::cuda {

// Copies from ordinary host memory to the current device, through pinned memory. Several threads
// may call it at once, and each gets a channel of its own.
class Uploader {
 public:
  // `from` is packed; the rows at `to` are `stride` bytes apart. They are there on return.
  void copy(const void* from, std::byte* to, int64_t rows, int64_t row_bytes, int64_t stride);
  // Frees the pinned memory, until the next copy.
  void release();

 private:
  struct Channel {
    Stream stream;
    PinnedMemory halves[2];  // One is filled while the other is sent.
    Event sent[2];
  };

  Channel acquire();

  std::mutex mutex_;
  std::vector<Channel> idle_;
};

}  // namespace lockstep::cuda
