#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <utility>

#include "base/dtype.h"
#include "model/model.h"
#include "model/tensor_index.h"
#include "plan/progress.h"
#include "program/weight_sink.h"

namespace lockstep {

// For each tensor, the range of columns that holds all that one node's ranks need of it.
using NodeColumns = std::unordered_map<std::string, Range>;

// Empty in a cell of one node, which needs everything.
NodeColumns columns_of_node(const Model& model, const Layout& layout, int node);

// The safetensors files of a folder: those that its index lists, or else model.safetensors. Every
// failure is an input error that names the file or tensor, and the remedy.
//
//   const Checkpoint checkpoint(folder);
//   source.stored_dtype = checkpoint.matrix_dtype();
//   checkpoint.check(Model(source));
class Checkpoint {
 public:
  // Reads the headers only. Throws if a file is missing, truncated or malformed. `sent` is as for
  // TensorIndex.
  explicit Checkpoint(std::string folder, const std::string& sent = {})
      : index_(std::move(folder), sent) {}

  // The one type of all matrices but routers and quantised ones. If they differ: float32, which
  // holds any exactly.
  DType matrix_dtype() const;
  // Of the first layer's modules that copies of one model store differently under the same config.
  std::vector<StoredElement> stored_elements() const;
  // Whether any NVFP4 matrix has no scale for its input.
  bool lacks_input_scales() const;
  // For a model whose head is tied. If both tensors are stored, it reads them until they differ.
  TiedTensors tied_tensors() const;
  // A hash of the tensors' names, types, shapes and sizes, to compare nodes by.
  uint64_t fingerprint() const;

  // Throws unless every tensor that `model` needs is here, with its shape and a type we can read,
  // and every table of experts names ones that exist.
  void check(const Model& model) const;
  // Throws, with the remedy, if the layer for multi-token prediction, or DSpark, has been left out.
  void check_draft_layer(const ModelFacts& model) const;

  // Reads the shard's slices and nothing else, on a few threads and through buffers of a fixed
  // size. Each is converted to the type and format of its buffer. Counts bytes in
  // `progress`. With `node`, storage is asked for what that node needs, and not for what the kernel
  // would read ahead.
  void load(const Shard& shard, WeightSink& sink, Progress& progress,
            const NodeColumns& node = {}) const;

 private:
  TensorIndex index_;
};

}  // namespace lockstep
