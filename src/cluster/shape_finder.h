#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "cluster/cell_shape.h"
#include "control/rank_messages.h"

namespace lockstep {

// Builds every rank's Program. Throws if the verifier rejects them.
std::vector<Program> build_verified_programs(const Model& model, const Layout& layout);

// Plans and verifies a cell's smaller shapes, each once. That takes seconds for a large cell, so it
// runs on a thread of its own while the leader's loop goes on.
class ShapeFinder {
 public:
  // Gives a shape without Programs, if one fits on devices like that empty one.
  using Resolve = std::function<std::optional<CellShape>(int nodes, const DeviceReport& device)>;

  // Without `resolve` it finds none.
  ShapeFinder(Model model, Resolve resolve)
      : model_(std::move(model)), resolve_(std::move(resolve)) {}

  ShapeSearch find(int nodes, const DeviceReport& device);

 private:
  struct Found {
    CellShape shape;
    std::vector<Program> programs;
  };

  std::unique_ptr<Found> search(int nodes, const DeviceReport& device) const;

  Model model_;
  Resolve resolve_;
  std::map<int, std::shared_future<std::unique_ptr<Found>>> searches_;  // By the number of nodes.
};

}  // namespace lockstep
