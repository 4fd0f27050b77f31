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

class ResumeMarker;

// The replies of a batch, one a line.
//
// While a run is incomplete, "<path>.incomplete" holds its ResumeMarker. A run whose marker agrees
// keeps the whole lines that exist and goes on after them. Without that file the output is
// replaced.
class BatchOutput {
 public:
  // An empty path means standard output. Throws if the file belongs to a different run.
  BatchOutput(std::string path, const ResumeMarker& marker);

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
