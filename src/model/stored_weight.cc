#include "model/stored_weight.h"

#include "base/error.h"
#include "base/range.h"
#include "model/tensor_names.h"

namespace lockstep {
namespace {

// Finds the tensors of one quantised matrix.
class MatrixFinder {
 public:
  MatrixFinder(const TensorIndex& index, std::string_view module, int64_t rows, int64_t cols)
      : index_(index), prefix_(std::string(module) + "."), rows_(rows), cols_(cols) {}

  bool has(const char* part) const { return index_.find(prefix_ + part) != nullptr; }

  StoredWeight fp8() const {
    StoredWeight weight{kBlockFp8, get("weight", {DType::kF8E4M3}, {rows_, cols_})};
    weight.scales = has("scale") ? &index_.get(prefix_ + "scale", {DType::kU8, DType::kF32})
                                 : &floating(has("weight_scale") ? "weight_scale" : kBlockScales);
    weight.format.scale_type = scale_type_of(*weight.scales);
    if (has("weight_scale") && weight.scales->bytes == size_of(*weight.scales->dtype)) {
      weight.format.block_rows = static_cast<int32_t>(round_up(rows_, kScaleBlock));
      weight.format.block_cols = static_cast<int32_t>(cols_);
    } else if (has("weight_scale") && weight.scales->shape == std::vector<int64_t>{rows_, 1}) {
      weight.format.block_rows = 1;
      weight.format.block_cols = static_cast<int32_t>(cols_);
    } else {
      index_.require_shape(*weight.scales,
                           {ceil_div(rows_, kScaleBlock), ceil_div(cols_, kScaleBlock)});
    }
    return weight;
  }

  StoredWeight fp4(const char* codes) const {
    const char* scales = has("scale") ? "scale" : "weight_scale";
    const bool is_nvfp4 = index_.get(prefix_ + scales).dtype != DType::kU8;
    StoredWeight weight{is_nvfp4 ? kNvfp4 : kMxfp4, get(codes, {DType::kU8}, {rows_, cols_ / 2})};
    weight.scales = get(scales, {dtype_of(weight.format.scale_type)}, {rows_, groups(weight)});
    if (!is_nvfp4) return weight;
    weight.tensor_scale_divides = has("weight_packed");
    weight.tensor_scale =
        &floating(weight.tensor_scale_divides ? "weight_global_scale" : "weight_scale_2");
    if (!weight.tensor_scale->shape.empty()) index_.require_shape(*weight.tensor_scale, {1});
    weight.input_scale = find_input_scale(index_, module_of(prefix_));
    return weight;
  }

  StoredWeight compressed_int4() const {
    if (has("weight_g_idx")) {
      fail_input(
          "the checkpoint in {} has {}weight_g_idx, but lockstep needs groups of consecutive "
          "columns; use one quantised without actorder \"group\"",
          index_.folder(), prefix_);
    }
    StoredWeight weight = int4("weight_scale", 1, has("weight_zero_point"));
    weight.values = get("weight_packed", {DType::kI32}, {rows_, cols_ / kCodesPerWord});
    index_.require_shape(*weight.scales, {rows_, groups(weight)});
    if (weight.format.has_zero_points) {
      weight.zero_points =
          get("weight_zero_point", {DType::kI32}, {ceil_div(rows_, kCodesPerWord), groups(weight)});
    }
    return weight;
  }

  StoredWeight awq() const {
    const int64_t words = ceil_div(rows_, kCodesPerWord);
    StoredWeight weight = int4("scales", 0, true);
    weight.is_awq = true;
    weight.values = get("qweight", {DType::kI32}, {cols_, words});
    index_.require_shape(*weight.scales, {groups(weight), rows_});
    weight.zero_points = get("qzeros", {DType::kI32}, {groups(weight), words});
    return weight;
  }

 private:
  static constexpr const char* kBlockScales = "weight_scale_inv";

  static ScaleType scale_type_of(const IndexedTensor& scales) {
    if (scales.dtype == DType::kU8) return ScaleType::kE8M0;
    if (scales.dtype == DType::kF32) return ScaleType::kFloat32;
    return scales.dtype == DType::kF16 ? ScaleType::kFloat16 : ScaleType::kBfloat16;
  }

  const IndexedTensor* get(const char* part, std::initializer_list<DType> types,
                           const std::vector<int64_t>& shape) const {
    const IndexedTensor& tensor = index_.get(prefix_ + part, types);
    index_.require_shape(tensor, shape);
    return &tensor;
  }

  const IndexedTensor& floating(const char* part) const {
    return index_.get(prefix_ + part, {DType::kBF16, DType::kF16, DType::kF32});
  }

  // The size of a group follows from how many lie along one `axis` of the scales.
  StoredWeight int4(const char* part, size_t axis, bool has_zero_points) const {
    const IndexedTensor& scales = floating(part);
    const int64_t count = scales.shape.size() == 2 ? std::max<int64_t>(scales.shape[axis], 1) : 1;
    const auto group = static_cast<int32_t>(round_up(ceil_div(cols_, count), kCodesPerWord));
    return {.format = {Element::kInt4, 1, group, scale_type_of(scales), has_zero_points},
            .scales = &scales};
  }

  int64_t groups(const StoredWeight& weight) const {
    if (cols_ % weight.format.block_cols == 0) return cols_ / weight.format.block_cols;
    fail_input(
        "{}weight in {} is {}, whose groups do not divide the {} columns that the config implies; "
        "check that config.json and any overrides describe these weights",
        prefix_, index_.folder(), describe(weight.format), cols_);
  }

  const TensorIndex& index_;
  std::string prefix_;
  int64_t rows_;
  int64_t cols_;
};

}  // namespace

StoredWeight find_weight(const TensorIndex& index, const std::string& name,
                         const std::vector<int64_t>& shape) {
  const IndexedTensor* plain = index.find(name);
  const auto holds = [&](DType dtype) { return plain != nullptr && plain->dtype == dtype; };
  if (shape.size() == 2) {
    const MatrixFinder matrix(index, module_of(name), shape[0], shape[1]);
    if (holds(DType::kF8E4M3)) return matrix.fp8();
    if (holds(DType::kU8)) return matrix.fp4("weight");
    if (plain == nullptr && matrix.has("qweight")) return matrix.awq();
    if (const IndexedTensor* packed = index.find(name + "_packed")) {
      return packed->dtype == DType::kU8 ? matrix.fp4("weight_packed") : matrix.compressed_int4();
    }
  } else if (holds(DType::kF8E4M3)) {
    fail_input(
        "{} in {} has the type {}, which lockstep reads only for matrices; use a "
        "checkpoint that leaves it unquantised",
        name, index.folder(), plain->type);
  }
  const IndexedTensor& values = index.get(name, {DType::kBF16, DType::kF16, DType::kF32});
  index.require_shape(values, shape);
  return {.values = &values};
}

const IndexedTensor* find_input_scale(const TensorIndex& index, std::string_view module) {
  const std::string prefix = std::string(module) + ".";
  const bool packed = index.find(prefix + "weight_packed") != nullptr;
  const IndexedTensor* scale = index.find(prefix + (packed ? "input_global_scale" : "input_scale"));
  const bool usable = scale != nullptr && scale->dtype && is_floating(*scale->dtype) &&
                      scale->bytes == size_of(*scale->dtype);
  return usable ? scale : nullptr;
}

bool can_hold(const WeightFormat& held, const WeightFormat& stored) {
  if (held.element == Element::kPlain || held.inline_scales) return true;
  if (held.element != stored.element || stored.block_rows % held.block_rows != 0) return false;
  if (held.element == Element::kE4M3) return true;
  return stored.block_cols % held.block_cols == 0 &&
         held.has_zero_points == stored.has_zero_points &&
         (held.element == Element::kInt4 || held.scale_type == stored.scale_type);
}

}  // namespace lockstep
