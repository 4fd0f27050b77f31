#pragma once

#include <cstdint>

#include "backend/cuda/context.h"
#include "program/weight_sink.h"

// Kernels that belong to no op.
namespace lockstep::cuda {

// The major compute capability that the current GPU's kernels were written for; 0 if it has none.
// With LOCKSTEP_PORTABLE_KERNELS=1 it is Blackwell's, so that Hopper can test what other GPUs run.
int kernel_generation();

// Stamps an op whose work is done by a library.
void stamp_op(const Context& context);
// A copy on the device, by a kernel like any other of the op.
void copy_in_chain(const Context& context, void* to, const void* from, int64_t bytes);

// Copies between pinned and device memory, all in one kernel: for the few kilobytes of a step, that
// starts sooner than the copy engine does. Nothing overlaps it.
struct CopyList {
  // Both addresses are aligned to 16 bytes, and both arrays padded to that.
  struct Span {
    const void* from;
    void* to;
    int64_t bytes;
  };
  static constexpr int kMaxSpans = 12;

  Span spans[kMaxSpans] = {};
  int count = 0;
  // Optional: Progress::step and Progress::op, which the kernel sets to the start of `step`.
  int64_t* step_target = nullptr;
  int32_t* op_target = nullptr;
  int64_t step = 0;
};
void run_copies(cudaStream_t stream, const CopyList& copies);

// `first` is the block's first element, in a float32, bfloat16 or FP8 buffer.
void fill_block(cudaStream_t stream, void* first, const Buffer& buffer, const Block& block,
                const RandomValues& values);

// Reads every byte of `memory`, a multiple of 1 MiB, as fast as the GPU can.
void read_all(cudaStream_t stream, void* memory, int64_t bytes);

}  // namespace lockstep::cuda
