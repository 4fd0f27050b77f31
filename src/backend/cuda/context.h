#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/batch.h"
#include "backend/chain_rules.h"
#include "plan/layout.h"
#include "program/program.h"

namespace lockstep::cuda {

inline constexpr int kHopper = 9;

// How a kernel overlaps its neighbours. Only some kernels take other than the first.
enum class Overlap : uint8_t {
  kUsual,  // It waits for the kernel before it, and the next one may start meanwhile.
  // The next one starts only after that wait, and so may at once read what earlier kernels wrote.
  kHoldsNext,
  // Its input is such data, so it works beside the kernel before it, and waits for that at its end.
  kBeside,
};

// Where a kernel writes its op's index, so that a fault or a stall can be placed.
struct Stamp {
  int32_t* target = nullptr;  // Optional: Progress::op, as the device sees it.
  int32_t op = 0;
  Overlap overlap = Overlap::kUsual;
  unsigned long long* began = nullptr;  // For profiles: when the op began, in nanoseconds.
};

// The arrays of the current Batch, on the device. Their addresses never change, so a captured
// graph may keep them. They are complete before the step's first kernel starts, but
// for what the kernels of chains.cu write, which nothing overlaps.
struct DeviceBatch {
  const Token* tokens = nullptr;
  const int32_t* positions = nullptr;
  const int64_t* cache_rows = nullptr;
  const Sequence* sequences = nullptr;
  const int32_t* pages = nullptr;
  const SampleRow* samples = nullptr;
  const LogitEdit* edits = nullptr;
};

// The output of the last norm, which it has also written in FP8 for the products that follow.
struct RoundedNorm {
  const void* source = nullptr;  // Null if there is none.
  void* data = nullptr;          // As Product::quantised.
  ScaleFormat format = ScaleFormat::kFloat32;
};

// For the partial sums of a product whose blocks share k, ours or cuBLASLt's.
struct Workspace {
  static constexpr int kBytes = 32 << 20;
  static constexpr int kCounters = 4096;

  std::byte* memory = nullptr;
  uint32_t* counters = nullptr;  // Zero between kernels.
};

struct Fp4Kernel;

// See gemm/blackwell/native.h.
struct NativeFp4 {
  const Fp4Kernel* kernel = nullptr;  // Null unless the cell has chosen it.
  std::span<std::byte> scratch;
};

struct SampleResult;

// What speculation adds to those. Draft rounds lie one after another, each with room
// for its tokens in every array.
struct DeviceChains {
  const Chain* chains = nullptr;
  const Token* next_tokens = nullptr;
  Sequence* sequences = nullptr;  // From op::PlaceChains: each chain as one sequence.
  BatchRows rounds;
  int32_t* accepted = nullptr;
  SampleResult* drafts = nullptr;
};

// What the launch of one op may use. Under capture, `batch` is a stand-in of which only the
// shape class and the extents hold for later replays.
struct Context {
  const Program& program;
  const Limits& limits;
  const Batch& batch;
  DeviceBatch device_batch;
  std::span<void* const> addresses;  // By BufferId; each is aligned to 256 bytes.
  int64_t pages = 0;                 // In every plane.
  void* scratch = nullptr;           // Shared by all ops: nothing in it outlives one op.
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  int generation = 0;  // The major number of the compute capability.
  Stamp stamp;
  RoundedNorm rounded;
  DeviceChains chains = {};
  Workspace workspace = {};
  NativeFp4 native_fp4 = {};
  std::span<uint8_t* const> row_peaks = {};  // From four_bit::RowPeaks.

  Context with(Overlap overlap) const {
    Context changed = *this;
    changed.stamp.overlap = overlap;
    return changed;
  }
  template <class T>
  T* data(BufferId buffer) const {
    return buffer.valid() ? static_cast<T*>(addresses[buffer.value]) : nullptr;
  }
  int rows(BufferId buffer) const {
    return static_cast<int>(batch.extents.rows_of(program[buffer]));
  }
  int cols(BufferId buffer) const { return static_cast<int>(program[buffer].cols); }
};

// Throws a system error: "<action>: <CUDA's text>".
void check(cudaError_t status, const char* action);

}  // namespace lockstep::cuda
