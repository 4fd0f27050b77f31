#include "model/checkpoint.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "model/block_scales.h"

namespace lockstep {
namespace {

// Small enough to stay in a core's cache between the read and the sink's copy.
constexpr int64_t kPieceBytes = 2 << 20;

std::vector<std::string> weight_files(const std::string& folder) {
  const std::string index = folder + "/" + kWeightsIndexFile;
  if (file_exists(index)) return read_safetensors_index(index);
  if (file_exists(folder + "/" + kWeightsFile)) return {kWeightsFile};
  fail_input(
      "{} has neither {} nor {}; add the weights in safetensors form, or pass --load-format dummy "
      "for random ones",
      folder, kWeightsFile, kWeightsIndexFile);
}

std::string format_shape(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t extent : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", extent);
  return "[" + text + "]";
}

bool is_router(const std::string& name) {
  return name.ends_with(".gate.weight") || name.ends_with(".weights_proj.weight") ||
         name.find(".router.") != std::string::npos;
}

// A tensor, and the open file that holds it.
struct Source {
  const WeightFile* file = nullptr;
  const StoredTensor* tensor = nullptr;
};

// Some rows of a slice: what one thread reads at a time.
struct Piece {
  Source values;
  Source scales;          // Only of an FP8 tensor.
  int64_t first_row = 0;  // Within the tensor.
  int64_t first_col = 0;
  Block to;

  DType stored() const { return *values.tensor->dtype; }
  int64_t row_bytes() const { return to.cols * size_of(stored()); }
  // Bytes from one row to the next, and where in the file the first value lies.
  int64_t stride() const { return values.tensor->shape.back() * size_of(stored()); }
  int64_t offset() const {
    return values.tensor->offset + first_row * stride() + first_col * size_of(stored());
  }
};

void cut_into_pieces(const Piece& whole, std::vector<Piece>& pieces) {
  // No two pieces may share a block of scales.
  const int64_t step =
      round_up(ceil_div(kPieceBytes, whole.stride()), whole.scales.tensor ? kScaleBlock : 1);
  for (int64_t row = 0; row < whole.to.rows; row += step) {
    Piece& piece = pieces.emplace_back(whole);
    piece.first_row += row;
    piece.to.first_row += row;
    piece.to.rows = std::min(step, whole.to.rows - row);
  }
}

StoredScales read_scales(const Piece& piece) {
  const StoredTensor& tensor = *piece.scales.tensor;
  const int64_t stride = tensor.shape.back();
  const int64_t first = piece.first_row / kScaleBlock * stride;
  const int64_t count = ceil_div(piece.first_row + piece.to.rows, kScaleBlock) * stride - first;
  const int64_t size = size_of(*tensor.dtype);
  std::vector<std::byte> stored(count * size);
  piece.scales.file->read(tensor.offset + first * size, count * size, stored.data());
  StoredScales scales{piece.first_row, piece.first_col, stride, std::vector<float>(count)};
  convert(stored.data(), *tensor.dtype, scales.values.data(), DType::kF32, count);
  return scales;
}

void write_scales(const Program& program, const Piece& piece, WeightSink& sink) {
  const Buffer& weight = program[piece.to.buffer];
  const StoredScales stored = read_scales(piece);
  const Block block = scales_of(program, piece.to);
  std::vector<float> scales;
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t col = 0; col < block.cols; ++col) {
      scales.push_back(stored.at(row * weight.block_rows, col * weight.block_cols));
    }
  }
  sink.write(block, scales.data());
}

// One thread's memory for pieces.
class PieceReader {
 public:
  // The piece's values, packed, in type `wanted`. They stay valid until the next call.
  const void* read(const Piece& piece, DType wanted) {
    const int64_t count = piece.to.rows * piece.to.cols;
    std::byte* values = reserve(values_, count * size_of(wanted));
    if (piece.scales.tensor == nullptr || wanted == DType::kF8E4M3) {
      read_unscaled(piece, wanted, values);
      return values;
    }
    products_.resize(count);
    read_unscaled(piece, DType::kF32, reinterpret_cast<std::byte*>(products_.data()));
    const StoredScales scales = read_scales(piece);
    for (int64_t row = 0; row < piece.to.rows; ++row) {
      float* products = &products_[row * piece.to.cols];
      for (int64_t col = 0; col < piece.to.cols; ++col) products[col] *= scales.at(row, col);
    }
    convert(products_.data(), DType::kF32, values, wanted, count);
    return values;
  }

 private:
  void read_unscaled(const Piece& piece, DType wanted, std::byte* values) {
    const int64_t count = piece.to.rows * piece.to.cols;
    const int64_t bytes = count * size_of(piece.stored());
    if (piece.row_bytes() != piece.stride()) {
      pick_columns(piece, wanted, values);
    } else if (piece.stored() == wanted) {
      piece.values.file->read(piece.offset(), bytes, values);
    } else {
      std::byte* stored = reserve(stored_, bytes);
      piece.values.file->read(piece.offset(), bytes, stored);
      convert(stored, piece.stored(), values, wanted, count);
    }
  }

  static std::byte* reserve(std::vector<std::byte>& memory, int64_t bytes) {
    if (std::ssize(memory) < bytes) memory.resize(bytes);
    return memory.data();
  }

  // Reading would take a system call for each row, or copy the other ranks' columns too.
  static void pick_columns(const Piece& piece, DType wanted, std::byte* values) {
    const WeightFile& file = *piece.values.file;
    const int64_t lead = piece.offset() % sysconf(_SC_PAGESIZE);
    const int64_t span = (piece.to.rows - 1) * piece.stride() + piece.row_bytes();
    file.require_size(piece.offset() + span);
    void* mapping = mmap(nullptr, lead + span, PROT_READ, MAP_SHARED | MAP_POPULATE, file.fd(),
                         piece.offset() - lead);
    if (mapping == MAP_FAILED) fail_errno("cannot map " + file.path());
    for (int64_t row = 0; row < piece.to.rows; ++row) {
      convert(static_cast<const std::byte*>(mapping) + lead + row * piece.stride(), piece.stored(),
              values + row * piece.to.cols * size_of(wanted), wanted, piece.to.cols);
    }
    munmap(mapping, lead + span);
  }

  std::vector<std::byte> values_;
  std::vector<std::byte> stored_;
  std::vector<float> products_;
};

}  // namespace

Checkpoint::Checkpoint(std::string folder) : folder_(std::move(folder)) {
  for (const std::string& name : weight_files(folder_)) {
    paths_.push_back(folder_ + "/" + name);
    for (const StoredTensor& tensor : read_safetensors_header(paths_.back())) {
      const auto [entry, is_new] = tensors_.insert({tensor.name, {paths_.size() - 1, tensor}});
      if (!is_new) {
        fail_input("{} is in both {} and {}; download or copy the checkpoint again", tensor.name,
                   paths_[entry->second.file], paths_.back());
      }
    }
  }
}

DType Checkpoint::matrix_dtype() const {
  std::optional<DType> common;
  for (const auto& [name, located] : tensors_) {
    const StoredTensor& tensor = located.tensor;
    if (tensor.shape.size() < 2 || !tensor.dtype || is_router(name)) continue;
    if (tensor.dtype == DType::kF8E4M3 || name.ends_with(kScaleSuffix)) continue;
    if (common && common != tensor.dtype) return DType::kF32;
    common = tensor.dtype;
  }
  return common.value_or(DType::kF32);
}

uint64_t Checkpoint::fingerprint() const {
  uint64_t sum = 0;  // Of hashes, since the map has no order.
  for (const auto& [name, located] : tensors_) {
    const StoredTensor& tensor = located.tensor;
    sum += hash_bytes(
        fmt::format("{} {} {} {}", name, tensor.type, format_shape(tensor.shape), tensor.bytes));
  }
  return sum;
}

const Checkpoint::Located& Checkpoint::find(const std::string& name,
                                            const std::vector<int64_t>& shape) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    fail_input(
        "the checkpoint in {} lacks the tensor {}; check that config.json and any overrides "
        "describe these weights, or download them again",
        folder_, name);
  }
  const StoredTensor& tensor = found->second.tensor;
  const std::string& path = paths_[found->second.file];
  if (!tensor.dtype) {
    fail_input("{} in {} has the type {}; use a checkpoint in BF16, F16, F32 or F8_E4M3",
               tensor.name, path, tensor.type);
  }
  if (tensor.shape != shape) {
    fail_input(
        "{} in {} has the shape {}, but the config implies {}; check that config.json and any "
        "overrides describe these weights",
        tensor.name, path, format_shape(tensor.shape), format_shape(shape));
  }
  return found->second;
}

const Checkpoint::Located* Checkpoint::find_scales(const StoredTensor& matrix,
                                                   const Buffer& target) const {
  if (matrix.dtype == DType::kF8E4M3) {
    std::vector<int64_t> blocks = matrix.shape;
    if (blocks.size() != 2) {
      fail_input(
          "{} in {} has the type {}, which lockstep reads only for matrices; use a "
          "checkpoint that leaves it unquantised",
          matrix.name, folder_, matrix.type);
    }
    for (int64_t& extent : blocks) extent = ceil_div(extent, kScaleBlock);
    return &find(matrix.name + kScaleSuffix, blocks);
  }
  if (target.dtype != DType::kF8E4M3) return nullptr;
  fail_input(
      "{} in {} has the type {}, but config.json declares FP8; pass --json-model-override-args "
      "'{{\"quantization_config\": null}}' to run these weights unquantised",
      matrix.name, folder_, matrix.type);
}

void Checkpoint::check(const Model& model) const {
  // Spare tensors are usually harmless: layers cut off by an override, or those for multi-token
  // prediction. A bias beside a matrix that we use is not.
  const Shard shard = model.build_whole();
  const std::vector<WeightSlice> slices = shard.weights.slices();
  for (const WeightSlice& slice : slices) {
    find_scales(find(slice.tensor, slice.shape).tensor, shard.program[slice.to.buffer]);
    const std::string bias = slice.tensor.substr(0, slice.tensor.rfind('.')) + ".bias";
    if (tensors_.contains(bias) && std::ranges::count(slices, bias, &WeightSlice::tensor) == 0) {
      fail_input(
          "the checkpoint in {} has the tensor {}, but {} models have no such bias; check that "
          "config.json describes these weights",
          folder_, bias, model.facts().family);
    }
  }
}

void Checkpoint::load(const Shard& shard, WeightSink& sink, Progress& progress, int threads) const {
  const std::vector<WeightSlice> slices = shard.weights.slices();
  std::vector<Piece> pieces;
  std::vector<std::optional<WeightFile>> files(paths_.size());
  const auto open = [&](const Located& located) {
    std::optional<WeightFile>& file = files[located.file];
    if (!file) file.emplace(paths_[located.file]);
    return Source{&*file, &located.tensor};
  };
  for (const WeightSlice& slice : slices) {
    const Located& values = find(slice.tensor, slice.shape);
    const Located* scales = find_scales(values.tensor, shard.program[slice.to.buffer]);
    cut_into_pieces({open(values), scales != nullptr ? open(*scales) : Source{}, slice.rows.begin,
                     slice.cols.begin, slice.to},
                    pieces);
  }
  // In file order, for the sake of read-ahead.
  std::ranges::sort(
      pieces, {}, [](const Piece& piece) { return std::pair(piece.values.file, piece.offset()); });

  begin_loading(shard.program, slices, progress);
  shard.weights.write_computed(sink);
  std::vector<PieceReader> readers(std::max(threads, 1));
  run_in_parallel(pieces.size(), threads, [&](size_t item, int thread) {
    const Piece& piece = pieces[item];
    const DType wanted = shard.program[piece.to.buffer].dtype;
    sink.write(piece.to, readers[thread].read(piece, wanted));
    if (wanted == DType::kF8E4M3) write_scales(shard.program, piece, sink);
    progress.bytes_loaded += bytes_of(shard.program, piece.to);
  });
}

}  // namespace lockstep
