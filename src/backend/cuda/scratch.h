#pragma once

#include <cstdint>

#include "base/range.h"

namespace lockstep::cuda {

// Lays arrays out one after another from `base`. With a null base it only measures them.
class ScratchLayout {
 public:
  explicit ScratchLayout(void* base = nullptr) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T>
  T* take(int64_t count) {
    constexpr int64_t kAlignment = 256;
    const int64_t offset = bytes_;
    bytes_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    return reinterpret_cast<T*>(base_ + offset);
  }

  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  int64_t bytes_ = 0;
};

}  // namespace lockstep::cuda
