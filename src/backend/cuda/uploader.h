#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <vector>

#include "backend/cuda/handles.h"
#include "base/range.h"

namespace lockstep::cuda {

// Copies from ordinary host memory to the current device, through pinned memory. Several threads
// may call it at once, and each gets a channel of its own.
class Uploader {
 public:
  static constexpr int64_t kPieceBytes = int64_t{2} << 20;

  // `from` is packed; the rows at `to` are `stride` bytes apart. They are there on return.
  void copy(const void* from, std::byte* to, int64_t rows, int64_t row_bytes, int64_t stride);
  // Has a kernel do the copying. For each run of the rows, `start` launches one that reads them
  // from pinned memory. All have finished on return. A row has at most kPieceBytes.
  using Start = std::function<void(cudaStream_t stream, const std::byte* pinned, Range rows)>;
  void feed(const void* from, int64_t rows, int64_t row_bytes, const Start& start);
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
