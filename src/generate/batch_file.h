#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace lockstep {

struct RequestLine {
  int64_t number = 0;  // In the file, from 1.
  std::string_view text;
};

// The lines of `content` that are not blank, without a byte-order mark or line endings.
std::vector<RequestLine> request_lines(std::string_view content);

// The replies of a batch, one a line.
//
// While a run is incomplete, a marker file "<path>.incomplete" holds a digest of its input. A run
// that finds its own digest there keeps the whole lines that exist and goes on after them. Without
// a marker the file is replaced.
class ReplyFile {
 public:
  // An empty path means standard output. Throws if the marker belongs to another input.
  ReplyFile(std::string path, uint64_t input_digest);

  // Lines written, by earlier runs too.
  int64_t lines() const { return lines_; }
  void append(std::string_view line);
  void mark_complete();

 private:
  std::string marker_path() const { return path_ + ".incomplete"; }

  std::string path_;
  UniqueFd file_;
  int64_t lines_ = 0;
};

}  // namespace lockstep
