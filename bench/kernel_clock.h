#pragma once

#include <cuda_runtime_api.h>
#include <cupti.h>
#include <cxxabi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"

namespace lockstep {

struct Launch {
  std::string kernel;
  double seconds = 0;
};

// Times kernels by CUPTI, each alone on a GPU that has had time to cool, since that is what the
// figures of FlashMLA and DeepGEMM mean. While one exists, launches are synchronous.
class KernelClock {
 public:
  KernelClock() {
    check(cuptiSubscribe(&subscriber_, isolate, nullptr));
    check(cuptiEnableDomain(1, subscriber_, CUPTI_CB_DOMAIN_RUNTIME_API));
    check(cuptiActivityRegisterCallbacks(lend_buffer, read_buffer));
    check(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
  }
  KernelClock(const KernelClock&) = delete;
  KernelClock& operator=(const KernelClock&) = delete;
  ~KernelClock() {
    cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cuptiUnsubscribe(subscriber_);
  }

  // The launches since the last call, in order.
  static std::vector<Launch> take() {
    check(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    const std::lock_guard lock(mutex_);
    std::ranges::sort(records_, {}, &Record::first);
    std::vector<Launch> launches;
    for (const Record& record : std::exchange(records_, {})) launches.push_back(record.second);
    return launches;
  }

 private:
  using Record = std::pair<uint64_t, Launch>;  // With its start.

  static void check(CUptiResult result) {
    if (result == CUPTI_SUCCESS) return;
    const char* text = "";
    cuptiGetResultString(result, &text);
    fail(ErrorKind::kSystem, "cannot time kernels ({}): stop any other profiler", text);
  }

  static void isolate(void* /*user*/, CUpti_CallbackDomain /*domain*/, CUpti_CallbackId /*id*/,
                      const void* data) {
    using Timer = std::chrono::steady_clock;
    // The peers clear 8 GB between launches, which takes about so long.
    constexpr Timer::duration kLongestRest = std::chrono::microseconds(2700);
    const std::string_view function = static_cast<const CUpti_CallbackData*>(data)->functionName;
    if (!function.starts_with("cudaLaunchKernel")) return;
    const Timer::time_point start = Timer::now();
    cudaDeviceSynchronize();
    std::this_thread::sleep_for(std::min(kLongestRest, 10 * (Timer::now() - start)));
  }

  static void lend_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
    *bytes = 1 << 20;
    *buffer = new uint8_t[*bytes];
    *most_records = 0;
  }

  static void read_buffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer,
                          size_t /*bytes*/, size_t filled) {
    const std::lock_guard lock(mutex_);
    for (CUpti_Activity* record = nullptr;
         cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS;) {
      const auto& kernel = *reinterpret_cast<const CUpti_ActivityKernel10*>(record);
      const double seconds = 1e-9 * static_cast<double>(kernel.end - kernel.start);
      records_.emplace_back(kernel.start, Launch{short_name(kernel.name), seconds});
    }
    delete[] buffer;
  }

  static std::string short_name(const char* symbol) {
    constexpr std::string_view kScope = "(anonymous namespace)::";
    const std::unique_ptr<char, decltype(&std::free)> demangled(
        abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
    std::string_view name = demangled ? demangled.get() : symbol;
    if (const size_t scope = name.find(kScope); scope != std::string_view::npos) {
      name.remove_prefix(scope + kScope.size());
    }
    return std::string(name.substr(0, name.find_first_of("<(")));
  }

  // CUPTI's buffers come back on a thread of its own, and without any pointer of ours.
  static inline std::mutex mutex_;
  static inline std::vector<Record> records_;
  CUpti_SubscriberHandle subscriber_ = nullptr;
};

}  // namespace lockstep
