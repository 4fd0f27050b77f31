#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace lockstep::cpu {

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

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Unmap> data_;
};

}  // namespace lockstep::cpu
