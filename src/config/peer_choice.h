#pragma once

#include <string>
#include <vector>

#include "config/settings.h"
#include "model/model.h"
#include "plan/layout.h"
#include "plan/peer_paths.h"

namespace lockstep {

// Makes the expert exchange an all-to-all where the flags ask for one and the rest of the layout
// allows it. The graphs go if only the host can count its rows.
void resolve_exchange(const LayoutSettings& flags, Layout& layout);

struct PeerChoice {
  PeerPaths paths;
  std::vector<std::string> notes;  // For the user: what takes which path, and why.
};

PeerChoice choose_peer_paths(const LayoutSettings& flags, const Model& model, const Layout& layout);

}  // namespace lockstep
