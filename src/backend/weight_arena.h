#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/file.h"

// An arena is one block of a device's memory that holds all of a rank's weights. A keeper process
// creates it and passes its descriptor to each new process of the rank, which maps it. It is freed
// when no process has it or its descriptor. Every function throws a system error on failure.
namespace lockstep {

// Where each weight begins within an arena.
inline constexpr int64_t kArenaAlignment = 4096;

class ArenaOwner {
 public:
  virtual ~ArenaOwner() = default;
  virtual int descriptor() const = 0;
};

// It starts as writable.
class ArenaMapping {
 public:
  virtual ~ArenaMapping() = default;
  virtual std::byte* data() const = 0;
  // No write may be under way.
  virtual void make_read_only() = 0;
};

// It starts as zero, and takes memory only where it is touched.
std::unique_ptr<ArenaOwner> create_cpu_arena(int64_t bytes);
std::unique_ptr<ArenaMapping> map_cpu_arena(UniqueFd descriptor, int64_t bytes);

// Its contents are unspecified. Creating it opens no context on the GPU, and so costs no more of
// its memory. Mapping it needs the GPU to be current.
std::unique_ptr<ArenaOwner> create_cuda_arena(int gpu, int64_t bytes);
std::unique_ptr<ArenaMapping> map_cuda_arena(UniqueFd descriptor, int gpu, int64_t bytes);

}  // namespace lockstep
