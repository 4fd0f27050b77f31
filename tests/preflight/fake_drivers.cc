// Stands in for libcuda, NVML and libibverbs on a machine with one GB200 and one adapter. The
// function that FAILING_CALL names fails. CUDA's functions are compiled against cuda.h, so the
// probes' own copies of its numbers and structures are checked here.
#include <cuda.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

constexpr CUdeviceptr kGpuMemory = 0x7000000;
constexpr int kDmaBufFd = 77;

int object = 0;  // Behind every handle.

bool fails(std::string_view function) {
  const char* failing = std::getenv("FAILING_CALL");
  return failing != nullptr && function == failing;
}

CUresult result(std::string_view function, bool valid = true) {
  if (!valid) return CUDA_ERROR_INVALID_VALUE;
  return fails(function) ? CUDA_ERROR_SYSTEM_NOT_READY : CUDA_SUCCESS;
}

template <class T, class Value>
CUresult give(T* place, Value value) {
  *place = value;
  return CUDA_SUCCESS;
}

void* handle(std::string_view function, bool valid = true) {
  errno = ENOMEM;
  return valid && !fails(function) ? &object : nullptr;
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned) {
  return result(__func__);
}
CUresult cuGetErrorName(CUresult error, const char** name) {
  return give(name, error == CUDA_ERROR_SYSTEM_NOT_READY ? "CUDA_ERROR_SYSTEM_NOT_READY" : nullptr);
}
CUresult cuDriverGetVersion(int* version) {
  return give(version, 13000);
}
CUresult cuDeviceGetCount(int* count) {
  return give(count, 1);
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return give(device, ordinal);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return give(context, nullptr);
}
CUresult cuCtxSetCurrent(CUcontext) {
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::strncpy(name, "NVIDIA GB200", size);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  *value = major ? 10 : 0;
  return result(__func__, major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice) {
  return give(uuid, CUuuid{{1, 2}});
}
CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = size_t{183} << 30;
  return give(total, size_t{184} << 30);
}
CUresult cuMemAlloc(CUdeviceptr* memory, size_t) {
  return give(memory, kGpuMemory);
}
CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return give(bytes, 2 << 20);
}
CUresult cuMemCreate(CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp* wanted,
                     unsigned long long) {
  return result(__func__, wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                              wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC &&
                              wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
}
CUresult cuMemExportToShareableHandle(void* exported, CUmemGenericAllocationHandle,
                                      CUmemAllocationHandleType type, unsigned long long) {
  std::memset(exported, 1, sizeof(CUmemFabricHandle));
  return result(__func__, type == CU_MEM_HANDLE_TYPE_FABRIC);
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle*, void* exported,
                                        CUmemAllocationHandleType) {
  return result(__func__, static_cast<CUmemFabricHandle*>(exported)->data[0] == 1);
}
CUresult cuMemGetHandleForAddressRange(void* fd, CUdeviceptr, size_t, CUmemRangeHandleType type,
                                       unsigned long long) {
  *static_cast<int*>(fd) = kDmaBufFd;
  return result(__func__, type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
}

int nvmlInit_v2() {
  if (fails(__func__)) std::abort();
  return 0;
}
int nvmlDeviceGetCount_v2(unsigned* count) {
  return give(count, 1);
}
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** device) {
  return give(device, &object);
}
// The words of nvmlGpuFabricInfo_v2_t: version, four of the cluster, status, clique, state, health.
int nvmlDeviceGetGpuFabricInfoV(void*, uint32_t* words) {
  if (words[0] != 0x02000024) return 25;
  words[1] = 0xab;
  words[6] = 7;
  words[7] = 3;
  words[8] = 0xaa;
  return 0;
}

void** ibv_get_device_list(int* count) {
  static void* device = &object;
  *count = 1;
  return &device;
}
const char* ibv_get_device_name(void*) {
  return "mlx5_0";
}
void* ibv_open_device(void*) {
  return handle(__func__);
}
void* ibv_alloc_pd(void*) {
  return handle(__func__);
}
// There is no peer memory module.
void* ibv_reg_mr(void*, uintptr_t memory, size_t, int) {
  return handle(__func__, memory != kGpuMemory);
}
void* ibv_reg_dmabuf_mr(void*, uint64_t, size_t, uint64_t, int fd, int) {
  return handle(__func__, fd == kDmaBufFd);
}
int ibv_dereg_mr(void*) {
  return 0;
}

}  // extern "C"
