#include "fleet/fleet.h"

#include <algorithm>
#include <list>
#include <set>

#include "config/resolve.h"
#include "fleet/child_cell.h"
#include "fleet/placement.h"
#include "fleet/restart_loop.h"
#include "launch/route.h"

namespace lockstep {
namespace {

// The cells that the router's process has started. One ends only when its restarts are given up.
class Children {
 public:
  // Fills in the ports that the cells have taken.
  explicit Children(std::vector<PlacedCell>& cells) {
    for (const PlacedCell& cell : cells) {
      serving_ += cell.address.role != CellRole::kPrefill ? 1 : 0;
      if (!cell.here) continue;
      children_.emplace_back(cell.invocation.name, cell.address.role, [&](const ServeHooks& hooks) {
        run_with_restarts(cell.invocation, hooks.on_port);
        return 0;
      });
    }
    auto child = children_.begin();
    for (PlacedCell& cell : cells) {
      if (cell.here) cell.address.endpoint.port = (child++)->wait_for_port();
      urls_.insert(cell.address.url());
    }
  }

  ~Children() {
    for (ChildCell& child : children_) child.ask_to_stop();
  }

  // A fleet must start whole. After that it goes on for as long as any cell can serve.
  void watch(const std::vector<RoutedCell>& cells, bool has_been_ready) {
    children_.remove_if([&](ChildCell& child) {
      const std::optional<Error> ending = child.ending();
      if (!ending) return false;
      serving_ -= child.role() != CellRole::kPrefill ? 1 : 0;
      if (!has_been_ready || (serving_ == 0 && !any_added_cell_serves(cells))) throw Error(*ending);
      log::error("{}; the other cells go on", ending->what());
      return true;
    });
    for (const RoutedCell& cell : cells) {
      if (has_been_ready || cell.state != "refused") continue;
      fail_input("the {} cell {} cannot join: {}", cell.role, cell.url, cell.problem);
    }
  }

 private:
  bool any_added_cell_serves(const std::vector<RoutedCell>& cells) const {
    return std::ranges::any_of(cells, [&](const RoutedCell& cell) {
      return cell.role != "prefill" && !urls_.contains(cell.url);
    });
  }

  std::set<std::string> urls_;  // Of all cells of the launch, here or not.
  std::list<ChildCell> children_;
  int serving_ = 0;  // Of all cells, here or not.
};

}  // namespace

bool is_fleet(std::span<const Invocation> invocations) {
  const Invocation& first = invocations.front();
  return !first.role.empty() || resolve_replicas(first.settings) > 1;
}

int serve_fleet(std::span<const Invocation> invocations) {
  Placement placement = place_cells(invocations);
  std::vector<PlacedCell>& cells = placement.cells;
  if (!placement.has_router) {
    const auto own = std::ranges::find(cells, true, &PlacedCell::here);
    if (own != cells.end()) run_with_restarts(own->invocation);
    return 0;
  }
  Settings settings = invocations.back().settings;
  settings.route.policy.await_all = true;
  settings.route.policy.silence =
      std::max(settings.route.policy.silence, settings.failures.policy.stall);
  {
    Children children(cells);
    std::vector<router::CellAddress> addresses;
    for (const PlacedCell& cell : cells) addresses.push_back(cell.address);
    run_router(settings, std::move(addresses), [&](const auto& seen, bool has_been_ready) {
      children.watch(seen, has_been_ready);
    });
  }
  log::info("stopped");
  return 0;
}

}  // namespace lockstep
