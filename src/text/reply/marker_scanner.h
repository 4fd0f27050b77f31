#pragma once

#include <span>
#include <string>
#include <string_view>

namespace lockstep::reply {

// Cuts a stream of text into markers and the text between them, wherever its chunks end.
class MarkerScanner {
 public:
  struct Piece {
    std::string_view text;    // Valid until the next append().
    std::string_view marker;  // The one that follows `text`; empty if more input is needed.
  };

  // No marker may be a prefix of another. They must outlive the scanner.
  explicit MarkerScanner(std::span<const std::string_view> markers) : markers_(markers) {}

  void append(std::string_view text);
  Piece next();

  // What next() has not returned. Once it asks for more input, that is the start of a marker.
  std::string_view rest() const { return std::string_view(buffer_).substr(consumed_); }
  std::string take_rest();

  // Whether `text` is a marker or part of one.
  bool is_markup(std::string_view text) const;

 private:
  std::span<const std::string_view> markers_;
  std::string buffer_;
  size_t consumed_ = 0;
};

}  // namespace lockstep::reply
