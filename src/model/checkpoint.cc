#include "model/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "model/block_scales.h"
#include "model/parallel.h"
#include "model/piece_reader.h"

namespace lockstep {
namespace {

// How many pieces the storage is asked for before they are needed.
constexpr size_t kPiecesAhead = 32;

bool is_router(const std::string& name) {
  return name.ends_with(".gate.weight") || name.ends_with(".weights_proj.weight") ||
         name.find(".router.") != std::string::npos;
}

}  // namespace

NodeColumns columns_of_node(const Model& model, const Layout& layout, int node) {
  NodeColumns columns;
  if (layout.nodes == 1) return columns;
  const Range ranks = layout.ranks_of_node(node);
  for (RankId rank{static_cast<int32_t>(ranks.begin)}; rank.value < ranks.end; ++rank.value) {
    for (const WeightSlice& slice : model.build(layout, rank).weights.slices()) {
      if (slice.rows.empty() || slice.cols.empty()) continue;
      Range& range = columns.try_emplace(slice.tensor, slice.cols).first->second;
      range = {std::min(range.begin, slice.cols.begin), std::max(range.end, slice.cols.end)};
    }
  }
  return columns;
}

Checkpoint::Checkpoint(std::string folder) : folder_(std::move(folder)) {
  for (const WeightFileContents& file : list_weight_files(folder_)) {
    paths_.push_back(folder_ + "/" + file.name);
    for (const StoredTensor& tensor : file.tensors) {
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
    sum += hash_bytes(fmt::format("{} {} [{}] {}", name, tensor.type, fmt::join(tensor.shape, ", "),
                                  tensor.bytes));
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
        "{} in {} has the shape [{}], but the config implies [{}]; check that config.json and any "
        "overrides describe these weights",
        tensor.name, path, fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
  }
  return found->second;
}

const Checkpoint::Located* Checkpoint::find_scales(const StoredTensor& matrix) const {
  if (matrix.dtype != DType::kF8E4M3) return nullptr;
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

void Checkpoint::check(const Model& model) const {
  // Spare tensors are usually harmless: layers cut off by an override, or those for multi-token
  // prediction. A bias beside a matrix that we use is not.
  const Shard shard = model.build_whole();
  const std::vector<WeightSlice> slices = shard.weights.slices();
  for (const WeightSlice& slice : slices) {
    const StoredTensor& tensor = find(slice.tensor, slice.shape).tensor;
    const bool declared_fp8 =
        shard.program[slice.to.buffer].dtype == DType::kF8E4M3 && !model.facts().rounds_to_fp8;
    if (find_scales(tensor) == nullptr && declared_fp8) {
      fail_input(
          "{} in {} has the type {}, but config.json declares FP8; pass --json-model-override-args "
          "'{{\"quantization_config\": null}}' to run these weights unquantised",
          tensor.name, folder_, tensor.type);
    }
    const std::string bias = slice.tensor.substr(0, slice.tensor.rfind('.')) + ".bias";
    if (tensors_.contains(bias) && std::ranges::count(slices, bias, &WeightSlice::tensor) == 0) {
      fail_input(
          "the checkpoint in {} has the tensor {}, but {} models have no such bias; check that "
          "config.json describes these weights",
          folder_, bias, model.facts().family);
    }
  }
}

void Checkpoint::check_draft_layer(const ModelFacts& model) const {
  const std::string name = fmt::format("model.layers.{}.eh_proj.weight", model.layers);
  if (tensors_.contains(name)) return;
  fail_input(
      "the checkpoint in {} has no MTP layer to draft with, since it lacks {}: remove the "
      "speculative flags, or draft from n-grams, which any model can",
      folder_, name);
}

void Checkpoint::load(const Shard& shard, WeightSink& sink, Progress& progress,
                      const NodeColumns& node) const {
  const std::vector<WeightSlice> slices = shard.weights.slices();
  std::vector<WeightChunk> pieces;
  std::vector<std::optional<WeightFile>> files(paths_.size());
  const auto open = [&](const Located& located) {
    std::optional<WeightFile>& file = files[located.file];
    if (!file) {
      file.emplace(paths_[located.file]);
      if (!node.empty()) file->read_only_on_request();
    }
    return OpenTensor{&*file, &located.tensor};
  };
  for (const WeightSlice& slice : slices) {
    const Located& values = find(slice.tensor, slice.shape);
    const Located* scales = find_scales(values.tensor);
    const auto shared = node.find(slice.tensor);
    const Range node_cols = shared != node.end() ? shared->second : Range{0, slice.shape.back()};
    cut_into_pieces(
        {open(values), scales != nullptr ? open(*scales) : OpenTensor{}, slice.rows.begin,
         slice.cols.begin, slice.to, shard.program[slice.to.buffer].dtype, node_cols},
        pieces);
  }
  // In file order, for the sake of read-ahead.
  std::ranges::sort(pieces, {}, [](const WeightChunk& piece) {
    return std::pair(piece.values.file, piece.offset());
  });

  begin_loading(shard.program, slices, progress);
  shard.weights.write_computed(sink);
  const auto ask_for = [&](size_t item) {
    if (!node.empty() && item < pieces.size()) prefetch(pieces[item]);
  };
  for (size_t item = 0; item < kPiecesAhead; ++item) ask_for(item);
  // Rounding a piece to FP8 takes about twice as long as moving it.
  const int threads =
      kLoaderThreads * (std::ranges::any_of(pieces, &WeightChunk::rounds_to_fp8) ? 3 : 1);
  std::vector<PieceReader> readers(threads);
  run_in_parallel(pieces.size(), threads, [&](size_t item, int thread) {
    ask_for(item + kPiecesAhead);
    const WeightChunk& piece = pieces[item];
    readers[thread].load(shard.program, piece, sink);
    progress.bytes_loaded += bytes_of(shard.program, piece.to);
  });
}

}  // namespace lockstep
