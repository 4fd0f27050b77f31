#include "model/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "model/expert_ids.h"
#include "model/parallel.h"
#include "model/piece_reader.h"
#include "model/stored_weight.h"
#include "model/tensor_names.h"

namespace lockstep {
namespace {

// How many pieces the storage is asked for before they are needed.
constexpr size_t kPiecesAhead = 32;

bool is_router(const std::string& name) {
  return name.ends_with(".gate.weight") || name.ends_with(".weights_proj.weight") ||
         name.find(".router.") != std::string::npos;
}

// With `may_round`, an FP8 buffer takes an unquantised matrix too.
StoredWeight find_slice(const TensorIndex& index, const Program& program, const WeightSlice& slice,
                        bool may_round) {
  const WeightFormat& held = program[slice.to.buffer].format;
  const StoredWeight weight = find_weight(index, slice.tensor, slice.shape);
  const bool plain = weight.format.element == Element::kPlain;
  if (can_hold(held, weight.format) || (may_round && plain && held.element == Element::kE4M3)) {
    return weight;
  }
  fail_input(
      "{} in {} is {}, but the config declares {}; pass --json-model-override-args "
      "'{{\"quantization_config\": null}}' to run these weights unquantised",
      weight.values->name, index.folder(), plain ? weight.values->type : describe(weight.format),
      describe(held));
}

void require_held(const IndexedTensor& tensor) {
  if (tensor.held) return;
  fail_input("this node has not kept {}, which it did not need when the trainer sent it",
             tensor.name);
}

bool hold_the_same(const TensorIndex& index, const IndexedTensor& a, const IndexedTensor& b) {
  constexpr int64_t kComparedBytes = 1 << 20;
  if (a.type != b.type || a.shape != b.shape || a.bytes != b.bytes) return false;
  const WeightFile a_file(index.paths()[a.file]);
  const WeightFile b_file(index.paths()[b.file]);
  std::string a_part;
  std::string b_part;
  for (int64_t done = 0; done < a.bytes && a_part == b_part; done += kComparedBytes) {
    a_part.resize(std::min(kComparedBytes, a.bytes - done));
    b_part.resize(a_part.size());
    a_file.read(a.offset + done, std::ssize(a_part), a_part.data());
    b_file.read(b.offset + done, std::ssize(b_part), b_part.data());
  }
  return a_part == b_part;
}

// The head's values, or its packed codes. Null if it has neither.
const IndexedTensor* find_head(const TensorIndex& index) {
  for (const char* name : {kHeadTensor, "lm_head.weight_packed", "lm_head.qweight"}) {
    if (const IndexedTensor* head = index.find(name)) return head;
  }
  return nullptr;
}

}  // namespace

NodeColumns columns_of_node(const Model& model, const Layout& layout, int node) {
  NodeColumns columns;
  if (layout.nodes == 1) return columns;
  const Range ranks = layout.ranks_of_node(node);
  for (RankId rank{static_cast<int32_t>(ranks.begin)}; rank.value < ranks.end; ++rank.value) {
    const WeightTable weights = model.build(layout, rank).weights;
    for (const WeightSlice& slice : weights.slices()) {
      if (slice.rows.empty() || slice.cols.empty()) continue;
      Range& range = columns.try_emplace(slice.tensor, slice.cols).first->second;
      range = {std::min(range.begin, slice.cols.begin), std::max(range.end, slice.cols.end)};
    }
    for (const ExpertIdTable& table : weights.expert_ids)
      columns[table.tensor] = {0, table.to.cols};
  }
  return columns;
}

DType Checkpoint::matrix_dtype() const {
  std::optional<DType> common;
  for (const auto& [name, tensor] : index_.all()) {
    const bool in_text_model = name.starts_with("model.") || name.starts_with("lm_head.");
    if (tensor.shape.size() < 2 || !in_text_model || !name.ends_with(".weight") || is_router(name))
      continue;
    if (!tensor.dtype || !is_floating(*tensor.dtype) || tensor.dtype == DType::kF8E4M3) continue;
    if (common && common != tensor.dtype) return DType::kF32;
    common = tensor.dtype;
  }
  return common.value_or(DType::kF32);
}

std::vector<StoredElement> Checkpoint::stored_elements() const {
  std::vector<StoredElement> elements;
  for (const auto& [modules, first] : {std::pair{"experts", "mlp.experts.0.gate_proj"},
                                       std::pair{"o_a_proj", "self_attn.o_a_proj"}}) {
    const IndexedTensor* tensor = index_.find(fmt::format("model.layers.0.{}.weight", first));
    if (tensor == nullptr) continue;
    elements.push_back({modules, tensor->dtype == DType::kF8E4M3 ? Element::kE4M3
                                 : tensor->dtype == DType::kU8   ? Element::kE2M1
                                                                 : Element::kPlain});
  }
  return elements;
}

bool Checkpoint::lacks_input_scales() const {
  return std::ranges::any_of(index_.all(), [&](const auto& entry) {
    const std::string& name = entry.first;
    const bool is_nvfp4 =
        name.ends_with(".weight_scale_2") || name.ends_with(".weight_global_scale");
    return is_nvfp4 && find_input_scale(index_, module_of(name)) == nullptr;
  });
}

TiedTensors Checkpoint::tied_tensors() const {
  const IndexedTensor* head = find_head(index_);
  if (head == nullptr) return TiedTensors::kEmbedding;
  const IndexedTensor* embedding = index_.find(kEmbeddingTensor);
  if (embedding == nullptr) return TiedTensors::kOnlyHead;
  return hold_the_same(index_, *embedding, *head) ? TiedTensors::kEmbedding
                                                  : TiedTensors::kDifferent;
}

uint64_t Checkpoint::fingerprint() const {
  uint64_t sum = 0;  // Of hashes, since the map has no order.
  for (const auto& [name, tensor] : index_.all()) {
    sum += hash_bytes(fmt::format("{} {} [{}] {}", name, tensor.type, fmt::join(tensor.shape, ", "),
                                  tensor.bytes));
  }
  return sum;
}

void Checkpoint::check(const Model& model) const {
  if (!model.facts().tied_head && find_head(index_) == nullptr &&
      index_.find(kEmbeddingTensor) != nullptr) {
    fail_input(
        "the checkpoint in {} lacks the tensor {}; download it again, or if the embedding is "
        "meant to be the head too, set tie_word_embeddings in config.json",
        index_.folder(), kHeadTensor);
  }
  // Spare tensors are usually harmless: layers cut off by an override, or those for multi-token
  // prediction. A bias beside a matrix that we use is not.
  const Shard shard = model.build_whole();
  const std::vector<WeightSlice> slices = shard.weights.slices();
  for (const WeightSlice& slice : slices) {
    find_slice(index_, shard.program, slice, model.facts().rounds_to_fp8);
    const std::string bias = std::string(module_of(slice.tensor)) + ".bias";
    if (index_.find(bias) != nullptr &&
        std::ranges::count(slices, bias, &WeightSlice::tensor) == 0) {
      fail_input(
          "the checkpoint in {} has the tensor {}, but {} models have no such bias; check that "
          "config.json describes these weights",
          index_.folder(), bias, model.facts().family);
    }
  }
  for (const ExpertIdTable& table : shard.weights.expert_ids) {
    if (index_.get(table.tensor).held) read_expert_ids(index_, table);
  }
}

void Checkpoint::check_draft_layer(const ModelFacts& model) const {
  if (index_.find(model.draft_tensor) != nullptr) return;
  fail_input(
      "the checkpoint in {} has no layer to draft with, since it lacks {}: remove the "
      "speculative flags, or draft from n-grams, which any model can",
      index_.folder(), model.draft_tensor);
}

void Checkpoint::load(const Shard& shard, WeightSink& sink, Progress& progress,
                      const NodeColumns& node) const {
  const std::vector<WeightSlice> slices = shard.weights.slices();
  std::vector<WeightChunk> pieces;
  std::vector<std::optional<WeightFile>> files(index_.paths().size());
  const auto open = [&](const IndexedTensor* tensor) {
    if (tensor == nullptr) return OpenTensor{};
    std::optional<WeightFile>& file = files[tensor->file];
    if (!file) {
      file.emplace(index_.paths()[tensor->file]);
      if (!node.empty()) file->read_only_on_request();
    }
    return OpenTensor{&*file, tensor};
  };
  for (const WeightSlice& slice : slices) {
    const StoredWeight weight = find_slice(index_, shard.program, slice, /*may_round=*/true);
    if (!slice.rows.empty() && !slice.cols.empty()) require_held(*weight.values);
    const auto shared = node.find(slice.tensor);
    const Range node_cols = shared != node.end() ? shared->second : Range{0, slice.shape.back()};
    cut_into_pieces({{weight.format, open(weight.values), open(weight.scales),
                      open(weight.zero_points), open(weight.tensor_scale), open(weight.input_scale),
                      weight.tensor_scale_divides, weight.is_awq},
                     slice.rows,
                     slice.cols,
                     node_cols,
                     slice.to,
                     shard.program[slice.to.buffer].dtype},
                    pieces);
  }
  // In file order, for the sake of read-ahead.
  std::ranges::sort(pieces, {}, [](const WeightChunk& piece) {
    return std::pair(piece.source.values.file, values_of(piece).offset());
  });

  begin_loading(shard.program, slices, progress);
  shard.weights.write_computed(sink);
  for (const ExpertIdTable& table : shard.weights.expert_ids) {
    require_held(index_.get(table.tensor));
    sink.write(table.to, read_expert_ids(index_, table).data());
  }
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
