#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "backend/tier/plane_copier.h"
#include "base/range.h"
#include "base/wire.h"
#include "program/program.h"

// Where KV lies, in terms that hold under every layout: by plane, page and column.
namespace lockstep {

// What one rank holds of a plane.
struct PlaneShare {
  std::string name;  // As in "layers.7.cache".
  Range columns;     // In bytes, of each part of a row of the whole model's plane.

  LOCKSTEP_WIRE_FIELDS(name, columns)
};

struct PageSlice {
  int32_t plane = 0;  // Among the shares of the rank that it refers to.
  int32_t page = 0;
  Range columns;

  LOCKSTEP_WIRE_FIELDS(plane, page, columns)
};

// One rank's planes.
class PlaneMap {
 public:
  // Enough to fill a link, and so little that a few in flight keep both ends copying.
  static constexpr int64_t kLeastPieceBytes = 1 << 20;

  PlaneMap(const Program& program, int32_t page_size, int32_t pages,
           const std::function<void*(BufferId)>& address_of);

  int32_t pages() const { return pages_; }
  const std::vector<PlaneShare>& shares() const { return shares_; }
  // The most that one message carries. Any one slice fits.
  int64_t piece_bytes() const { return piece_bytes_; }
  // Throws a peer error unless the slice lies within this rank's planes.
  StridedBlock locate(const PageSlice& slice) const;

 private:
  int32_t pages_;
  int64_t piece_bytes_ = kLeastPieceBytes;
  std::vector<PlaneShare> shares_;
  std::vector<StridedBlock> first_pages_;  // By plane.
};

// Columns of one of this rank's planes, and who has them.
struct SliceSource {
  int32_t plane = 0;
  Range columns;
  int32_t holder = 0;
  int32_t holders_plane = 0;
};

// Covers `wanted` from the shares of `holders`. Where several hold the same, as with MLA under
// tensor parallelism, it takes turns among them from `turn` on. Throws a peer error at a gap.
std::vector<SliceSource> find_routes(std::span<const PlaneShare> wanted,
                                     std::span<const std::vector<PlaneShare>> holders,
                                     int32_t turn);

}  // namespace lockstep
