#include "worker/transfer/plane_map.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep {

PlaneMap::PlaneMap(const Program& program, int32_t page_size, int32_t pages,
                   const std::function<void*(BufferId)>& address_of)
    : pages_(pages) {
  for (BufferId id{0}; id.value < std::ssize(program.buffers); ++id.value) {
    const Buffer& plane = program[id];
    if (plane.storage != Storage::kPlane) continue;
    const int64_t first = plane.first_col * size_of(plane.dtype);
    const int64_t width = plane.row_bytes() / plane.parts;
    shares_.push_back({plane.name, {first, first + width}});
    first_pages_.push_back(
        {static_cast<std::byte*>(address_of(id)), int64_t{page_size} * plane.parts, width, width});
    piece_bytes_ = std::max(piece_bytes_, first_pages_.back().bytes());
  }
}

StridedBlock PlaneMap::locate(const PageSlice& slice) const {
  const Range wanted = slice.columns;
  const bool known = slice.plane >= 0 && slice.plane < std::ssize(shares_);
  const Range held = known ? shares_[slice.plane].columns : Range{};
  if (slice.page < 0 || slice.page >= pages_ || wanted.begin < held.begin ||
      wanted.begin >= wanted.end || wanted.end > held.end) {
    fail(ErrorKind::kPeer, "it has no bytes {} to {} in page {} of plane {}", wanted.begin,
         wanted.end, slice.page, slice.plane);
  }
  StridedBlock strip = first_pages_[slice.plane];
  strip.first += slice.page * strip.bytes() + (wanted.begin - held.begin);
  strip.width = wanted.size();
  return strip;
}

std::vector<SliceSource> find_routes(std::span<const PlaneShare> wanted,
                                     std::span<const std::vector<PlaneShare>> holders,
                                     int32_t turn) {
  std::vector<SliceSource> routes;
  for (int32_t plane = 0; plane < std::ssize(wanted); ++plane) {
    const PlaneShare& share = wanted[plane];
    for (int64_t next = share.columns.begin; next < share.columns.end;) {
      std::vector<SliceSource> choices;
      for (int32_t holder = 0; holder < std::ssize(holders); ++holder) {
        const auto held = std::ranges::find(holders[holder], share.name, &PlaneShare::name);
        if (held == holders[holder].end() || !held->columns.contains(next)) continue;
        choices.push_back({plane,
                           {next, std::min(held->columns.end, share.columns.end)},
                           holder,
                           static_cast<int32_t>(held - holders[holder].begin())});
      }
      if (choices.empty()) {
        fail(ErrorKind::kPeer, "none of its ranks holds byte {} of {}", next, share.name);
      }
      routes.push_back(choices[turn++ % choices.size()]);
      next = routes.back().columns.end;
    }
  }
  return routes;
}

}  // namespace lockstep
