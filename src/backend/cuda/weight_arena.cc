// Arenas on a GPU, through the driver's virtual-memory API. Unlike a CUDA IPC handle, such memory
// belongs to no context, so it outlives a rank's fault and can be mapped read-only.
#include "backend/weight_arena.h"

#include <cuda.h>

#include <optional>

#include "base/error.h"
#include "base/range.h"
#include "preflight/driver.h"

namespace lockstep {
namespace {

constexpr CUmemAllocationHandleType kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr unsigned long long kNoFlags = 0;

const preflight::CudaDriver& driver() {
  static const preflight::CudaDriver loaded;
  return loaded;
}

// For releasing, which fails in a context that has faulted. The process is then about to end.
template <class... Args>
void call_and_go_on(const char* function, Args... args) {
  try {
    driver().call(function, args...);
  } catch (const Error&) {
    return;
  }
}

CUmemAllocationProp memory_of(int gpu) {
  CUmemAllocationProp memory{};
  memory.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  memory.requestedHandleTypes = kByDescriptor;
  memory.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  memory.location.id = gpu;
  return memory;
}

size_t in_whole_pages(const CUmemAllocationProp& memory, int64_t bytes) {
  size_t page = 0;
  driver().call("cuMemGetAllocationGranularity", &page, &memory,
                CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  return round_up(bytes, static_cast<int64_t>(page));
}

// The members of these two are filled in after construction, so that a failure half-way releases
// what has been made.
struct CudaArenaOwner final : ArenaOwner {
  ~CudaArenaOwner() override {
    file = {};
    if (handle) call_and_go_on("cuMemRelease", *handle);
  }
  int descriptor() const override { return file.get(); }

  std::optional<CUmemGenericAllocationHandle> handle;
  UniqueFd file;
};

struct CudaArenaMapping final : ArenaMapping {
  ~CudaArenaMapping() override {
    if (mapped) call_and_go_on("cuMemUnmap", address, size);
    if (address != 0) call_and_go_on("cuMemAddressFree", address, size);
    if (handle) call_and_go_on("cuMemRelease", *handle);
  }
  std::byte* data() const override { return reinterpret_cast<std::byte*>(address); }
  void make_read_only() override { allow(CU_MEM_ACCESS_FLAGS_PROT_READ); }

  void allow(CUmemAccess_flags flags) const {
    const CUmemAccessDesc access{.location = location, .flags = flags};
    driver().call("cuMemSetAccess", address, size, &access, size_t{1});
  }

  CUmemLocation location{};
  size_t size = 0;
  std::optional<CUmemGenericAllocationHandle> handle;
  CUdeviceptr address = 0;
  bool mapped = false;
};

}  // namespace

std::unique_ptr<ArenaOwner> create_cuda_arena(int gpu, int64_t bytes) {
  const CUmemAllocationProp memory = memory_of(gpu);
  auto arena = std::make_unique<CudaArenaOwner>();
  CUmemGenericAllocationHandle handle = 0;
  driver().call("cuMemCreate", &handle, in_whole_pages(memory, bytes), &memory, kNoFlags);
  arena->handle = handle;
  int descriptor = -1;
  driver().call("cuMemExportToShareableHandle", &descriptor, handle, kByDescriptor, kNoFlags);
  arena->file = UniqueFd(descriptor);
  return arena;
}

std::unique_ptr<ArenaMapping> map_cuda_arena(UniqueFd descriptor, int gpu, int64_t bytes) {
  const CUmemAllocationProp memory = memory_of(gpu);
  auto arena = std::make_unique<CudaArenaMapping>();
  arena->location = memory.location;
  arena->size = in_whole_pages(memory, bytes);
  CUmemGenericAllocationHandle handle = 0;
  // The driver takes the descriptor itself in place of a pointer.
  driver().call("cuMemImportFromShareableHandle", &handle,
                reinterpret_cast<void*>(intptr_t{descriptor.get()}), kByDescriptor);
  arena->handle = handle;
  driver().call("cuMemAddressReserve", &arena->address, arena->size, /*alignment=*/size_t{0},
                CUdeviceptr{0}, kNoFlags);
  driver().call("cuMemMap", arena->address, arena->size, /*offset=*/size_t{0}, handle, kNoFlags);
  arena->mapped = true;
  arena->allow(CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  return arena;
}

}  // namespace lockstep
