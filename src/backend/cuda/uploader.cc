#include "backend/cuda/uploader.h"

#include <algorithm>
#include <cstring>

#include "backend/cuda/context.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kHalfBytes = int64_t{2} << 20;
constexpr const char* kFailure = "cannot copy weights to the GPU";

}  // namespace

Uploader::Channel Uploader::acquire() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) {
    return {make_stream(),
            {allocate_pinned(kHalfBytes), allocate_pinned(kHalfBytes)},
            {make_event(cudaEventDisableTiming), make_event(cudaEventDisableTiming)}};
  }
  Channel channel = std::move(idle_.back());
  idle_.pop_back();
  return channel;
}

void Uploader::copy(const void* from, std::byte* to, int64_t rows, int64_t row_bytes,
                    int64_t stride) {
  if (rows == 0 || row_bytes == 0) return;
  Channel channel = acquire();
  cudaStream_t stream = channel.stream.get();
  const int64_t most_rows = std::max<int64_t>(1, kHalfBytes / row_bytes);
  int half = 0;
  for (int64_t row = 0; row < rows; row += most_rows) {
    const int64_t height = std::min(most_rows, rows - row);
    // Only a single row can be too long for one piece.
    for (int64_t offset = 0; offset < row_bytes; offset += kHalfBytes, half ^= 1) {
      const int64_t width = std::min(kHalfBytes, row_bytes - offset);
      std::byte* staged = channel.halves[half].get();
      check(cudaEventSynchronize(channel.sent[half].get()), kFailure);
      std::memcpy(staged, static_cast<const std::byte*>(from) + row * row_bytes + offset,
                  height * width);
      check(cudaMemcpy2DAsync(to + row * stride + offset, stride, staged, width, width, height,
                              cudaMemcpyHostToDevice, stream),
            kFailure);
      check(cudaEventRecord(channel.sent[half].get(), stream), kFailure);
    }
  }
  check(cudaStreamSynchronize(stream), kFailure);
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(channel));
}

void Uploader::release() {
  const std::lock_guard lock(mutex_);
  idle_.clear();
}

}  // namespace lockstep::cuda
