#include "backend/cpu/pages.h"

#include <sys/mman.h>

#include "base/error.h"
#include "base/units.h"

namespace lockstep::cpu {

Pages::Pages(int64_t bytes, Use use) : bytes_(bytes) {
  if (bytes == 0) return;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) fail_errno("cannot map " + format_bytes(bytes) + " of memory");
  data_ = {static_cast<std::byte*>(data), Unmap{static_cast<size_t>(bytes)}};
  // Only advice: a kernel without huge pages refuses it, and all is well.
  madvise(data, bytes, use == Use::kDense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

void Pages::Unmap::operator()(std::byte* data) const {
  if (bytes > 0) munmap(data, bytes);
}

void collapse_to_huge_pages(std::byte* data, int64_t bytes) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1.
  // The kernel passes over a huge page of which nothing has been touched.
  for (int64_t at = 0; at < bytes; at += kHugePageBytes) {
    [[maybe_unused]] const std::byte first = *static_cast<volatile std::byte*>(data + at);
  }
  madvise(data, bytes, kCollapse);
}

}  // namespace lockstep::cpu
