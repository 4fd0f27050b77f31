#pragma once

#include <cstdint>

// Drivers, loaded at run time so that any build can probe them. They can hang or crash, and are
// never unloaded, so use them only in a child: a ProbeProcess, a rank or a keeper.
namespace lockstep::preflight {

class DriverLibrary {
 public:
  // Throws a system error if it cannot be loaded.
  explicit DriverLibrary(const char* file);

  // The arguments must have the types of the function's parameters. Throws a system error if the
  // library has no such function.
  template <class Result = int, class... Args>
  Result call(const char* function, Args... args) const {
    return reinterpret_cast<Result (*)(Args...)>(symbol(function))(args...);
  }

 private:
  void* symbol(const char* name) const;

  void* handle_;
};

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

  DriverLibrary library_;
};

}  // namespace lockstep::preflight
