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

// Something that nodes or cells must agree on: a flag, a library's version, or a digest of a file.
struct NamedSetting {
  std::string name;                     // As in "the page size".
  std::string value;                    // Empty if it is not known, which agrees with anything.
  std::vector<uint64_t> parts;          // Of a digest, to find where two files differ.
  std::vector<std::string> part_names;  // They are not sent.

  LOCKSTEP_WIRE_FIELDS(name, value, parts)
};

// What a cell tells other cells, and a router, about itself. It holds for all of its epochs.
struct CellIdentity {
  CellRole role = CellRole::kWhole;
  uint16_t bootstrap_port = 0;      // Of a prefill cell; see Request::kv_source.
  std::vector<NamedSetting> model;  // Cells that agree in these can continue each other's requests.
  std::vector<NamedSetting> cache;  // If they agree in these too, pages can move between them.

  LOCKSTEP_WIRE_FIELDS(role, bootstrap_port, model, cache)
};

// A value, and the nodes or the cell that have it.
struct ValueAt {
  std::string value;
  std::string place;
};

// As in "16 on A and 64 on B". Nothing if all the values that are known agree.
std::optional<std::string> describe_difference(std::span<const ValueAt> values,
                                               std::string_view separator = " and ");

struct SettingMismatch {
  std::string name;
  std::string values;  // From describe_difference, with the first tensor that differs, if any.

  std::string text() const { return name + " is " + values; }
};

// The first fact of `second` that `first` contradicts or lacks. Those that only `first` has pass.
std::optional<SettingMismatch> find_difference(std::span<const NamedSetting> first,
                                               std::string_view first_name,
                                               std::span<const NamedSetting> second,
                                               std::string_view second_name);

}  // namespace lockstep
