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

const PackedMatrix& Context::pack(BufferId id, int64_t matrices, bool may_round_to_bf16) {
  const auto emplace = [&](BufferId part, const NarrowKernel* narrow) -> PackedMatrix* {
    if (!part.valid()) return nullptr;
    const Buffer& matrix = program[part];
    return &memory[part.value].packed.emplace(kernels, Packing{matrix.dtype, matrix.format, narrow},
                                              matrices, matrix.capacity / matrices, matrix.cols);
  };
  const Buffer& buffer = program[id];
  if (!buffer.scales.valid()) require_matrix(id);
  std::optional<PackedMatrix>& packed = memory[id.value].packed;
  if (!packed) {
    const NarrowKernel* narrow = nullptr;
    if (buffer.format.inline_scales) {
      narrow = buffer.format.element == Element::kInt4 ? kernels.int4 : kernels.int8;
    } else if (bf16_products && may_round_to_bf16 && buffer.dtype == DType::kBF16) {
      narrow = kernels.bf16;
    }
    emplace(id, narrow);
    if (buffer.format.is_four_bit()) {
      packed->scale_groups_by(emplace(buffer.scales, nullptr),
                              emplace(buffer.zero_points, nullptr));
    }
  }
  LOCKSTEP_CHECK(packed->rows() * matrices == buffer.capacity);
  return *packed;
}

}  // namespace lockstep::cpu
