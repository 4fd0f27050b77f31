#include "backend/cpu/context.h"

#include "base/error.h"

namespace lockstep::cpu {

void Context::require(BufferId id, std::initializer_list<DType> types) const {
  if (std::ranges::find(types, program[id].dtype) != types.end()) return;
  fail_input("its buffer {} is {}, where {} would do", program[id].name, name_of(program[id].dtype),
             name_of(*types.begin()));
}

void Context::require_float32(std::initializer_list<BufferId> ids) const {
  for (const BufferId id : ids) {
    if (id.valid()) require(id, {DType::kF32});
  }
}

void Context::require_matrix(BufferId id) const {
  require(id, {DType::kBF16, DType::kF16, DType::kF32});
}

const PackedMatrix& Context::pack(BufferId id, int64_t matrices) {
  const Buffer& buffer = program[id];
  if (!buffer.scales.valid()) require_matrix(id);
  std::optional<PackedMatrix>& packed = memory[id.value].packed;
  if (!packed) {
    Packing packing{buffer.dtype, buffer.quantization};
    if (buffer.quantization != Quantization::kNone) {
      packing.narrow = buffer.quantization == Quantization::kInt4 ? kernels.int4 : kernels.int8;
    } else if (bf16_products && buffer.dtype == DType::kBF16) {
      packing.narrow = kernels.bf16;
    }
    packed.emplace(kernels, packing, matrices, buffer.capacity / matrices, buffer.cols);
  }
  LOCKSTEP_CHECK(packed->rows() * matrices == buffer.capacity);
  return *packed;
}

}  // namespace lockstep::cpu
