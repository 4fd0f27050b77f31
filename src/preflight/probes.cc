#include "preflight/probes.h"

#include <sys/mman.h>

#include <array>

#include "base/crypto.h"
#include "base/error.h"
#include "preflight/checks.h"
#include "preflight/driver.h"
#include "preflight/probe_process.h"

// The numbers and structures here are those of cuda.h, nvml.h and verbs.h, which a build for the
// CPU does not have. The child's exit frees whatever a probe takes.
namespace lockstep::preflight {
namespace {

using Uuid = std::array<char, 16>;

constexpr size_t kGpuPageBytes = size_t{2} << 20;

std::string hexadecimal(const Uuid& uuid) {
  return to_hex({uuid.data(), uuid.size()});
}

// Empty if `action` does not throw.
std::string error_of(const std::function<void()>& action) {
  try {
    action();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

template <class T>
ProbeResult<T> probe(const std::string& name, Milliseconds limit,
                     const std::function<std::vector<T>()>& ask) {
  ProbeResult<T> probed;
  probed.failure = error_of([&] {
    const std::string answer = run_isolated(name, limit, [&] { return wire::encode(ask()); });
    probed.items = wire::decode<std::vector<T>>(answer);
  });
  return probed;
}

std::vector<FabricPort> ask_nvml() {
  struct FabricInfo {  // nvmlGpuFabricInfo_v2_t
    uint32_t version;
    Uuid cluster;
    int32_t status;
    uint32_t clique;
    uint8_t state;
    uint32_t health;
  };
  constexpr int kNotSupported = 3;
  const SharedLibrary nvml("libnvidia-ml.so.1");
  const auto require = [&](int result) {
    if (result == 0) return;
    fail(ErrorKind::kSystem, "NVML failed: {}", nvml.call<const char*>("nvmlErrorString", result));
  };
  require(nvml.call("nvmlInit_v2"));
  unsigned count = 0;
  require(nvml.call("nvmlDeviceGetCount_v2", &count));
  std::vector<FabricPort> ports;
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    require(nvml.call("nvmlDeviceGetHandleByIndex_v2", index, &device));
    FabricInfo info{.version = sizeof(FabricInfo) | 2U << 24};
    const int result = nvml.call("nvmlDeviceGetGpuFabricInfoV", device, &info);
    if (result != kNotSupported) require(result);
    ports.push_back({info.state, info.status,
                     info.cluster == Uuid{} ? "" : hexadecimal(info.cluster), info.clique,
                     info.health});
  }
  return ports;
}

// The same three steps that NCCL takes before it trusts NVLink between nodes.
void share_fabric_memory(const CudaDriver& cuda, int ordinal) {
  constexpr int kFabricHandle = 8;
  struct Properties {  // CUmemAllocationProp
    int type = 1;      // Pinned.
    int handle_types = kFabricHandle;
    int location_type = 1;  // A device.
    int location = 0;
    void* windows_metadata = nullptr;
    uint64_t flags = 0;
  };
  const Properties properties{.location = ordinal};
  size_t bytes = 0;
  uint64_t handle = 0;
  std::array<uint8_t, 64> exported{};
  cuda.call("cuMemGetAllocationGranularity", &bytes, &properties, 0);
  cuda.call("cuMemCreate", &handle, bytes, &properties, uint64_t{0});
  cuda.call("cuMemExportToShareableHandle", exported.data(), handle, kFabricHandle, uint64_t{0});
  cuda.call("cuMemImportFromShareableHandle", &handle, exported.data(), kFabricHandle);
}

// It makes no context, and so takes no memory on any GPU.
std::vector<Gpu> list_gpus(const CudaDriver& cuda) {
  constexpr int kCapabilityMajor = 75;
  constexpr int kCapabilityMinor = 76;
  int count = 0;
  cuda.call("cuDeviceGetCount", &count);
  if (count == 0) fail(ErrorKind::kSystem, "the CUDA driver shows no GPU");
  std::vector<Gpu> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0;
    std::array<char, 256> name{};
    Uuid uuid{};
    int major = 0;
    int minor = 0;
    cuda.call("cuDeviceGet", &device, ordinal);
    cuda.call("cuDeviceGetName", name.data(), static_cast<int>(name.size() - 1), device);
    cuda.call("cuDeviceGetUuid_v2", uuid.data(), device);
    cuda.call("cuDeviceGetAttribute", &major, kCapabilityMajor, device);
    cuda.call("cuDeviceGetAttribute", &minor, kCapabilityMinor, device);
    gpus.push_back({name.data(), hexadecimal(uuid), 10 * major + minor});
  }
  return gpus;
}

std::vector<Gpu> try_gpus(bool with_fabric) {
  const CudaDriver cuda;
  std::vector<Gpu> gpus = list_gpus(cuda);
  for (int ordinal = 0; ordinal < std::ssize(gpus); ++ordinal) {
    Gpu& gpu = gpus[ordinal];
    cuda.use(ordinal);
    cuda.call("cuMemGetInfo_v2", &gpu.free_bytes, &gpu.total_bytes);
    if (with_fabric) gpu.fabric_error = error_of([&] { share_fabric_memory(cuda, ordinal); });
  }
  return gpus;
}

// 0 if the library is absent.
int32_t version_of(const char* file, const char* function, Milliseconds limit) {
  const ProbeResult<int32_t> probed = probe<int32_t>(file, limit, [&] {
    int32_t version = 0;
    SharedLibrary(file).call(function, &version);
    return std::vector{version};
  });
  return probed.items.empty() ? 0 : probed.items[0];
}

class Adapter {
 public:
  Adapter(const SharedLibrary& verbs, void* device) : verbs_(verbs) {
    void* context = verbs.call<void*>("ibv_open_device", device);
    if (context == nullptr) fail_errno("ibv_open_device");
    domain_ = verbs.call<void*>("ibv_alloc_pd", context);
    if (domain_ == nullptr) fail_errno("ibv_alloc_pd");
  }

  // More than the usual default limits on locked memory, which are 64 KiB and 8 MiB.
  void register_host_memory() const {
    constexpr size_t kBytes = size_t{128} << 20;
    void* memory =
        mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail_errno("mmap");
    void* region = verbs_.call<void*>("ibv_reg_mr", domain_, memory, kBytes, kAccess);
    if (region == nullptr) fail_errno("ibv_reg_mr");
    verbs_.call("ibv_dereg_mr", region);
    munmap(memory, kBytes);
  }

  // Through a peer memory module, or else through DMA-BUF.
  void register_gpu_memory() const {
    constexpr int kDmaBuf = 1;
    const CudaDriver cuda;
    cuda.use(0);
    const CudaDriver::Address memory = cuda.allocate(kGpuPageBytes);
    if (verbs_.call<void*>("ibv_reg_mr", domain_, memory, kGpuPageBytes, kAccess) != nullptr)
      return;
    int fd = -1;
    cuda.call("cuMemGetHandleForAddressRange", &fd, memory, kGpuPageBytes, kDmaBuf, uint64_t{0});
    if (verbs_.call<void*>("ibv_reg_dmabuf_mr", domain_, uint64_t{0}, kGpuPageBytes, memory, fd,
                           kAccess) == nullptr) {
      fail_errno("ibv_reg_dmabuf_mr");
    }
  }

 private:
  static constexpr int kAccess = 1;  // Local writes only: no peer can reach the memory.

  const SharedLibrary& verbs_;
  void* domain_ = nullptr;
};

std::vector<MemoryRegistration> ask_verbs(bool with_gpu) {
  const SharedLibrary verbs("libibverbs.so.1");
  int count = 0;
  void** devices = verbs.call<void**>("ibv_get_device_list", &count);
  if (devices == nullptr || count == 0) fail(ErrorKind::kSystem, "libibverbs finds no adapter");
  std::vector<MemoryRegistration> results(count);
  for (int index = 0; index < count; ++index) {
    MemoryRegistration& result = results[index];
    result.device = verbs.call<const char*>("ibv_get_device_name", devices[index]);
    result.open_error = error_of([&] {
      const Adapter adapter(verbs, devices[index]);
      result.host_error = error_of([&] { adapter.register_host_memory(); });
      if (with_gpu) result.gpu_error = error_of([&] { adapter.register_gpu_memory(); });
    });
  }
  return results;
}

}  // namespace

ProbeResult<FabricPort> probe_fabric(Milliseconds limit) {
  return probe<FabricPort>("NVML", limit, ask_nvml);
}

ProbeResult<Gpu> probe_gpu_models(Milliseconds limit) {
  return probe<Gpu>("the CUDA driver", limit, [] { return list_gpus(CudaDriver()); });
}

void probe_drivers(Machine& machine, bool gpus, Milliseconds limit) {
  if (machine.simulated) return;
  if (gpus) {
    machine.fabric = probe_fabric(limit);
    const bool with_fabric = !nvlink_domain(machine).empty();
    machine.gpus = probe<Gpu>("the CUDA driver", limit, [&] { return try_gpus(with_fabric); });
    machine.cuda_version = version_of("libcuda.so.1", "cuDriverGetVersion", limit);
    machine.nccl_version = version_of("libnccl.so.2", "ncclGetVersion", limit);
  }
  if (selected_ports(machine).empty()) return;
  machine.registrations = probe<MemoryRegistration>(
      "the RDMA driver", limit, [&] { return ask_verbs(!machine.gpus.items.empty()); });
}

}  // namespace lockstep::preflight
