#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace lockstep::cpu {

inline constexpr int64_t kHugePageBytes = int64_t{2} << 20;

// Zeroed memory that costs nothing until it is touched.
class Pages {
 public:
  enum class Use : uint8_t {
    kSparse,  // Much of it may never be touched.
    kDense,   // All of it will be, so huge pages save address translation and waste nothing.
  };

  Pages() = default;
  Pages(int64_t bytes, Use use);

  std::byte* data() const { return data_.get(); }
  int64_t bytes() const { return bytes_; }
  // Gives up its memory for as much at `data`, which outlives it.
  void move_to(std::byte* data) { data_ = {data, Unmap{0}}; }

 private:
  struct Unmap {
    size_t bytes;  // 0 if the memory is another's.
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Unmap> data_;
  int64_t bytes_ = 0;
};

// Backs whole huge pages of a shared mapping with huge pages, where the kernel can. By default it
// gives shared memory none, whatever the advice.
void collapse_to_huge_pages(std::byte* data, int64_t bytes);

}  // namespace lockstep::cpu
