#include "preflight/driver.h"

#include "base/error.h"

namespace lockstep::preflight {

CudaDriver::CudaDriver() : library_("libcuda.so.1") {
  call("cuInit", 0U);
}

void CudaDriver::use(int ordinal) const {
  int device = 0;
  void* context = nullptr;
  call("cuDeviceGet", &device, ordinal);
  call("cuDevicePrimaryCtxRetain", &context, device);
  call("cuCtxSetCurrent", context);
}

CudaDriver::Address CudaDriver::allocate(size_t bytes) const {
  Address address = 0;
  call("cuMemAlloc_v2", &address, bytes);
  return address;
}

bool CudaDriver::idle() const {
  constexpr int kNotReady = 600;
  const int result = library_.call("cuStreamQuery", static_cast<void*>(nullptr));
  if (result != kNotReady) require(result, "cuStreamQuery");
  return result == 0;
}

void CudaDriver::require(int result, const char* function) const {
  if (result == 0) return;
  const char* name = nullptr;
  library_.call("cuGetErrorName", result, &name);
  fail(ErrorKind::kSystem, "{} returned {} ({})", function, name == nullptr ? "an error" : name,
       result);
}

}  // namespace lockstep::preflight
