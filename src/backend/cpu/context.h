#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "backend/batch.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/packed_matrix.h"
#include "backend/cpu/pages.h"
#include "backend/cpu/thread_pool.h"
#include "plan/layout.h"
#include "program/micro_batches.h"
#include "program/program.h"

namespace lockstep::cpu {

// Hands out arrays from a piece of scratch memory, one after another. An op describes its scratch
// as a struct that takes its members from an Arena, which serves to measure it and to use it.
class Arena {
 public:
  explicit Arena(const std::byte* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T = float>
  T* take(int64_t count) {
    constexpr int64_t kCacheLine = 64;
    const uintptr_t address = base_ + used_;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    return reinterpret_cast<T*>(address);
  }
  OutRows take_rows(int64_t rows, int64_t cols) { return {take(rows * cols), cols}; }
  int64_t used() const { return used_; }

 private:
  uintptr_t base_;
  int64_t used_ = 0;
};

// Memory that ops take turns to use, in `copies` that each suit the greediest.
class Scratch {
 public:
  template <class Arrays, class... Args>
  void reserve(const Args&... args) {
    Arena arena(nullptr);
    Arrays(arena, args...);
    bytes_ = std::max(bytes_, arena.used());
  }
  void allocate(int copies) { memory_ = Pages(copies * bytes_, Pages::Use::kSparse); }

  template <class Arrays, class... Args>
  Arrays get(int copy, const Args&... args) const {
    Arena arena(memory_.data() + copy * bytes_);
    return Arrays(arena, args...);
  }

 private:
  int64_t bytes_ = 0;
  Pages memory_;
};

// The simplest scratch.
struct FloatArray {
  float* data;

  FloatArray(Arena& arena, int64_t count) : data(arena.take(count)) {}
};

// Where one buffer lives: packed if ops multiply by it, and otherwise as the Program describes it.
struct Memory {
  Pages plain;
  std::optional<PackedMatrix> packed;
  // For MlaAttention::kv_up: each head's transposed key rows, and its value rows. It is loaded into
  // `plain`, which is freed once they have been made from it.
  std::optional<PackedMatrix> absorbed_keys;
  std::optional<PackedMatrix> absorbed_values;

  // Those that hold a weight in its final form.
  std::vector<Pages*> loaded_pages() {
    if (absorbed_keys) return {&absorbed_keys->memory(), &absorbed_values->memory()};
    return {packed ? &packed->memory() : &plain};
  }
};

// All that an op works with.
struct Context {
  const Program& program;
  Limits limits;
  const Kernels& kernels;
  ThreadPool& pool;
  bool bf16_products = false;  // As in BackendOptions.
  std::vector<Memory> memory;  // One for each buffer.
  Scratch op_scratch;          // One copy, for all of an op's tasks.
  Scratch thread_scratch;      // A copy for each thread.
  Scratch rounded_inputs;      // One copy; see rounded_for().

  Batch* batch = nullptr;               // Set during a step,
  StepOutput output;                    // which fills this.
  const Extents* first_half = nullptr;  // Set during an op of the second micro-batch.
  bool drafting = false;                // Set during an op of a draft round.

  int64_t rows(BufferId id) const { return batch->extents.rows_of(program[id]); }
  int64_t cols(BufferId id) const { return program[id].cols; }

  template <class T = float>
  T* row(BufferId id, int64_t index = 0) const {
    const int64_t first = first_half != nullptr ? second_offset(program[id], *first_half) : 0;
    return reinterpret_cast<T*>(memory[id.value].plain.data() + first +
                                index * program[id].row_bytes());
  }
  InRows in(BufferId id) const { return {row(id), cols(id), rows(id)}; }
  OutRows out(BufferId id) const { return {row(id), cols(id)}; }
  const PackedMatrix& matrix(BufferId id) const { return *memory[id.value].packed; }

  // While binding. Each throws an input error if the kernels cannot take the buffer's type.
  void require(BufferId id, std::initializer_list<DType> types) const;
  void require_float32(std::initializer_list<BufferId> ids) const;  // Absent ones pass.
  void require_matrix(BufferId id) const;
  // The first call for a buffer decides whether its products may round their inputs to bfloat16.
  const PackedMatrix& pack(BufferId id, int64_t matrices = 1, bool may_round_to_bf16 = true);

  // Calls `task(row, thread)` for `rows` rows that each cost about `cost` operations.
  template <class Task>
  void for_each_row(int64_t rows, int64_t cost, const Task& task) const {
    constexpr int64_t kTaskCost = 16384;  // Less is not worth handing to another thread.
    const int64_t run = ceil_div(kTaskCost, cost);
    pool.run(ceil_div(rows, run), [&](int64_t index, int thread) {
      for (int64_t r = index * run; r < std::min(rows, (index + 1) * run); ++r) task(r, thread);
    });
  }
};

// Piece `index` of [0, total) in pieces of `size`.
constexpr Range piece(int64_t total, int64_t size, int64_t index) {
  return {index * size, std::min(total, (index + 1) * size)};
}

}  // namespace lockstep::cpu
