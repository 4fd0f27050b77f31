#include "cluster/shape_finder.h"

#include "program/verifier.h"

namespace lockstep {

std::vector<Program> build_verified_programs(const Model& model, const Layout& layout) {
  std::vector<Program> programs;
  for (RankId rank{0}; rank.value < layout.world_size(); ++rank.value) {
    programs.push_back(model.build(layout, rank).program);
  }
  if (const std::optional<Violation> violation = verify(layout, programs)) {
    fail(ErrorKind::kSystem,
         "the ranks' programs do not fit together, which is a bug in lockstep: {}",
         violation->message);
  }
  return programs;
}

ShapeSearch ShapeFinder::find(int nodes, const DeviceReport& device) {
  if (!resolve_) return {};
  auto& result = searches_[nodes];
  if (!result.valid()) {
    result = std::async(std::launch::async, &ShapeFinder::search, this, nodes, device);
  }
  if (result.wait_for(Milliseconds(0)) != std::future_status::ready) return {.pending = true};
  return {.shape = result.get() ? &result.get()->shape : nullptr};
}

std::unique_ptr<ShapeFinder::Found> ShapeFinder::search(int nodes,
                                                        const DeviceReport& device) const {
  try {
    std::optional<CellShape> shape = resolve_(nodes, device);
    if (!shape) return {};
    auto found = std::make_unique<Found>(Found{std::move(*shape)});
    found->shape.programs = found->programs = build_verified_programs(model_, found->shape.layout);
    return found;
  } catch (const Error& error) {
    log::warning("the cell cannot run on {} node(s): {}", nodes, error.what());
    return {};
  }
}

}  // namespace lockstep
