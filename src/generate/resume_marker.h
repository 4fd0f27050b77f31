#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

struct PreparedCell;
struct RequestLine;
struct ServedModel;
struct Settings;

// All that decides a batch's replies, beyond rounding. It is stored beside an unfinished output, so
// that a run with other values cannot continue that file. docs/batches.md has the formats.
class ResumeMarker {
 public:
  // `lines` are those of `input`.
  ResumeMarker(std::string_view input, std::span<const RequestLine> lines, const Settings& settings,
               const PreparedCell& prepared, const ServedModel& model);

  std::string text() const;

  // How the run that wrote the marker `stored` differed, as in "another --dtype"; empty if this run
  // may continue it.
  std::optional<std::string> difference_from(std::string_view stored) const;

 private:
  // Names and values are part of the stored format. A setting at its default is left out, so a
  // release that adds one still resumes older markers.
  std::map<std::string, std::string, std::less<>> fields_;
  uint64_t format_1_digest_;
};

}  // namespace lockstep
