#include "backend/cuda/uploader.h"

#include <algorithm>
#include <cstring>

#include "backend/cuda/context.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

constexpr const char* kFailure = "cannot copy weights to the GPU";

}  // namespace

Uploader::Channel Uploader::acquire() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) {
    return {make_stream(),
            {allocate_pinned(kPieceBytes), allocate_pinned(kPieceBytes)},
            {make_event(cudaEventDisableTiming), make_event(cudaEventDisableTiming)}};
  }
  Channel channel = std::move(idle_.back());
  idle_.pop_back();
  return channel;
}

void Uploader::copy(const void* from, std::byte* to, int64_t rows, int64_t row_bytes,
                    int64_t stride) {
  if (row_bytes <= kPieceBytes) {
    return feed(from, rows, row_bytes,
                [&](cudaStream_t stream, const std::byte* pinned, Range part) {
                  check(cudaMemcpy2DAsync(to + part.begin * stride, stride, pinned, row_bytes,
                                          row_bytes, part.size(), cudaMemcpyHostToDevice, stream),
                        kFailure);
                });
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t offset = 0; offset < row_bytes; offset += kPieceBytes) {
      const int64_t width = std::min(kPieceBytes, row_bytes - offset);
      copy(static_cast<const std::byte*>(from) + row * row_bytes + offset,
           to + row * stride + offset, 1, width, width);
    }
  }
}

void Uploader::feed(const void* from, int64_t rows, int64_t row_bytes, const Start& start) {
  if (rows == 0 || row_bytes == 0) return;
  Channel channel = acquire();
  cudaStream_t stream = channel.stream.get();
  const int64_t most_rows = kPieceBytes / row_bytes;
  for (int64_t row = 0, half = 0; row < rows; row += most_rows, half ^= 1) {
    const Range part{row, std::min(rows, row + most_rows)};
    std::byte* pinned = channel.halves[half].get();
    check(cudaEventSynchronize(channel.sent[half].get()), kFailure);
    std::memcpy(pinned, static_cast<const std::byte*>(from) + row * row_bytes,
                part.size() * row_bytes);
    start(stream, pinned, part);
    check(cudaEventRecord(channel.sent[half].get(), stream), kFailure);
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
