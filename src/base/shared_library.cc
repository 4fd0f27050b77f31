#include "base/shared_library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace lockstep {

SharedLibrary::SharedLibrary(const char* file)
    : file_(file), handle_(dlopen(file, RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) fail(ErrorKind::kSystem, "{}", dlerror());
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(ErrorKind::kSystem, "{} is too old to have {}", file_, name);
  return address;
}

}  // namespace lockstep
