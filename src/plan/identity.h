#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.h"
#include "plan/layout.h"

namespace lockstep {

struct IdentityField {
  std::string name;  // As in "the page size".
  std::string value;

  LOCKSTEP_WIRE_FIELDS(name, value)
};

// What a cell tells other cells, and a router, about itself. It holds for all of its epochs.
struct CellIdentity {
  CellRole role = CellRole::kWhole;
  uint16_t bootstrap_port = 0;  // Of a prefill cell; see Request::kv_source.
  std::vector<IdentityField>
      model;  // Cells that agree in these can continue each other's requests.
  std::vector<IdentityField> cache;  // If they agree in these too, pages can move between them.

  LOCKSTEP_WIRE_FIELDS(role, bootstrap_port, model, cache)
};

// The first trait that differs, as in "the page size is 16 on A and 64 on B".
std::optional<std::string> find_difference(std::span<const IdentityField> first,
                                           std::string_view first_name,
                                           std::span<const IdentityField> second,
                                           std::string_view second_name);

}  // namespace lockstep
