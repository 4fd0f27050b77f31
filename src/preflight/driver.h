#pragma once

#include <cstdint>

#include "base/shared_library.h"

// Drivers, loaded at run time so that any build can probe them. They can hang or crash, and are
// never unloaded, so use them only in a child: a ProbeProcess, a rank or a keeper.
namespace lockstep::preflight {

// CUDA's driver API. Every method throws a system error that names the call and CUDA's error.
class CudaDriver {
 public:
  using Address = uint64_t;

  CudaDriver();

  template <class... Args>
  void call(const char* function, Args... args) const {
    require(library_.call(function, args...), function);
  }

  // Makes the GPU's primary context current, as cudaSetDevice does.
  void use(int ordinal) const;
  Address allocate(size_t bytes) const;
  // Whether the default stream has done all that it was given.
  bool idle() const;

 private:
  void require(int result, const char* function) const;

  SharedLibrary library_;
};

}  // namespace lockstep::preflight
