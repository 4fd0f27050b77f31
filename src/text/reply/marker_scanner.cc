#include "text/reply/marker_scanner.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace lockstep::reply {

void MarkerScanner::append(std::string_view text) {
  buffer_.erase(0, std::exchange(consumed_, 0));
  buffer_ += text;
}

MarkerScanner::Piece MarkerScanner::next() {
  const std::string_view rest = this->rest();
  for (size_t offset = 0; offset < rest.size(); ++offset) {
    const std::string_view tail = rest.substr(offset);
    for (const std::string_view marker : markers_) {
      const bool whole = tail.starts_with(marker);
      if (!whole && !marker.starts_with(tail)) continue;
      const Piece piece = {rest.substr(0, offset), whole ? marker : ""};
      consumed_ += piece.text.size() + piece.marker.size();
      return piece;
    }
  }
  consumed_ = buffer_.size();
  return {.text = rest};
}

std::string MarkerScanner::take_rest() {
  return buffer_.substr(std::exchange(consumed_, buffer_.size()));
}

bool MarkerScanner::is_markup(std::string_view text) const {
  return std::any_of(markers_.begin(), markers_.end(),
                     [&](std::string_view marker) { return contains(marker, text); });
}

}  // namespace lockstep::reply
