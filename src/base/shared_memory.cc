#include "base/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>

#include "base/error.h"

namespace lockstep {

SharedMemory SharedMemory::create(size_t bytes) {
  UniqueFd fd(memfd_create("lockstep", MFD_CLOEXEC));
  if (!fd.valid()) fail_errno("cannot create shared memory");
  // Reserving now turns a later SIGBUS into an error here.
  errno = posix_fallocate(fd.get(), 0, static_cast<off_t>(bytes));
  if (errno != 0) fail_errno("cannot reserve shared memory");
  return SharedMemory(std::move(fd));
}

SharedMemory::SharedMemory(UniqueFd fd) : fd_(std::move(fd)) {
  struct stat status{};
  if (fstat(fd_.get(), &status) != 0) fail_errno("cannot open shared memory");
  bytes_ = status.st_size;
  data_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, fd_.get(), 0);
  if (data_ == MAP_FAILED) fail_errno("cannot map shared memory");
}

SharedMemory::~SharedMemory() {
  munmap(data_, bytes_);
}

}  // namespace lockstep
