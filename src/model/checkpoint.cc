#include "model/checkpoint.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <tuple>

#include "base/error.h"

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
  return name.ends_with(".gate.weight") || name.find(".router.") != std::string::npos;
}

// Some rows of a slice: what one thread reads at a time.
struct Piece {
  size_t file = 0;
  int64_t offset = 0;  // Of its first value.
  int64_t stride = 0;  // Bytes from one row to the next.
  DType stored = DType::kF32;
  Block to;

  int64_t row_bytes() const { return to.cols * size_of(stored); }
};

void cut_into_pieces(const WeightSlice& slice, size_t file, const StoredTensor& tensor,
                     std::vector<Piece>& pieces) {
  const DType stored = *tensor.dtype;
  const int64_t stride = slice.shape.back() * size_of(stored);
  const int64_t first =
      tensor.offset + slice.rows.begin * stride + slice.cols.begin * size_of(stored);
  const int64_t step = ceil_div(kPieceBytes, stride);
  for (int64_t row = 0; row < slice.to.rows; row += step) {
    Block to = slice.to;
    to.first_row += row;
    to.rows = std::min(step, slice.to.rows - row);
    pieces.push_back({file, first + row * stride, stride, stored, to});
  }
}

// One thread's memory for pieces.
class PieceReader {
 public:
  // The piece's values, packed, in type `wanted`. They stay valid until the next call.
  const void* read(const WeightFile& file, const Piece& piece, DType wanted) {
    const int64_t count = piece.to.rows * piece.to.cols;
    std::byte* values = reserve(values_, count * size_of(wanted));
    if (piece.row_bytes() != piece.stride) {
      pick_columns(file, piece, wanted, values);
    } else if (piece.stored == wanted) {
      file.read(piece.offset, count * size_of(wanted), values);
    } else {
      std::byte* stored = reserve(stored_, count * size_of(piece.stored));
      file.read(piece.offset, count * size_of(piece.stored), stored);
      convert(stored, piece.stored, values, wanted, count);
    }
    return values;
  }

 private:
  static std::byte* reserve(std::vector<std::byte>& memory, int64_t bytes) {
    if (std::ssize(memory) < bytes) memory.resize(bytes);
    return memory.data();
  }

  // Reading would take a system call for each row, or copy the other ranks' columns too.
  static void pick_columns(const WeightFile& file, const Piece& piece, DType wanted,
                           std::byte* values) {
    const int64_t lead = piece.offset % sysconf(_SC_PAGESIZE);
    const int64_t span = (piece.to.rows - 1) * piece.stride + piece.row_bytes();
    file.require_size(piece.offset + span);
    void* mapping = mmap(nullptr, lead + span, PROT_READ, MAP_SHARED | MAP_POPULATE, file.fd(),
                         piece.offset - lead);
    if (mapping == MAP_FAILED) fail_errno("cannot map " + file.path());
    for (int64_t row = 0; row < piece.to.rows; ++row) {
      convert(static_cast<const std::byte*>(mapping) + lead + row * piece.stride, piece.stored,
              values + row * piece.to.cols * size_of(wanted), wanted, piece.to.cols);
    }
    munmap(mapping, lead + span);
  }

  std::vector<std::byte> values_;
  std::vector<std::byte> stored_;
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

const Checkpoint::Located& Checkpoint::find(const WeightSlice& slice) const {
  const auto found = tensors_.find(slice.tensor);
  if (found == tensors_.end()) {
    fail_input(
        "the checkpoint in {} lacks the tensor {}; check that config.json and any overrides "
        "describe these weights, or download them again",
        folder_, slice.tensor);
  }
  const StoredTensor& tensor = found->second.tensor;
  const std::string& path = paths_[found->second.file];
  if (!tensor.dtype) {
    fail_input("{} in {} has the type {}; use a checkpoint in BF16, F16 or F32", tensor.name, path,
               tensor.type);
  }
  if (tensor.shape != slice.shape) {
    fail_input(
        "{} in {} has the shape {}, but the config implies {}; check that config.json and any "
        "overrides describe these weights",
        tensor.name, path, format_shape(tensor.shape), format_shape(slice.shape));
  }
  return found->second;
}

void Checkpoint::check(const Model& model) const {
  // Spare tensors are usually harmless: layers cut off by an override, or those for multi-token
  // prediction. A bias beside a matrix that we use is not.
  for (const WeightSlice& slice : model.build_whole().weights.slices()) {
    find(slice);
    const std::string bias = slice.tensor.substr(0, slice.tensor.rfind('.')) + ".bias";
    if (tensors_.contains(bias)) {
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
  for (const WeightSlice& slice : slices) {
    const auto& [file, tensor] = find(slice);
    if (!files[file]) files[file].emplace(paths_[file]);
    cut_into_pieces(slice, file, tensor, pieces);
  }
  // In file order, for the sake of read-ahead.
  std::sort(pieces.begin(), pieces.end(), [](const Piece& left, const Piece& right) {
    return std::tie(left.file, left.offset) < std::tie(right.file, right.offset);
  });

  begin_loading(shard.program, slices, progress);
  shard.weights.write_computed(sink);
  std::vector<PieceReader> readers(std::max(threads, 1));
  run_in_parallel(pieces.size(), threads, [&](size_t item, int thread) {
    const Piece& piece = pieces[item];
    const DType wanted = shard.program[piece.to.buffer].dtype;
    sink.write(piece.to, readers[thread].read(*files[piece.file], piece, wanted));
    progress.bytes_loaded += bytes_of(shard.program, piece.to);
  });
}

}  // namespace lockstep
