#pragma once

#include <deque>
#include <string>
#include <string_view>

#include "cluster/incident_record.h"

// An incident as a JSON file. docs/failures.md describes the format. Within a version, fields are
// only ever added.
namespace lockstep {

inline constexpr int kIncidentVersion = 1;

// Writes the incidents of one run, and keeps the latest hundred of them.
class IncidentFolder {
 public:
  IncidentFolder(std::string folder, std::string build)
      : folder_(std::move(folder)), build_(std::move(build)) {}

  // Names the file, unless the record has one. If it cannot be written, this logs why and leaves
  // the name empty: a verdict never depends on a disk.
  void write(IncidentRecord& record);

 private:
  std::string folder_;
  std::string build_;
  int64_t count_ = 0;
  std::deque<std::string> paths_;
};

// The file's content for a person. Throws an input error, which names `source`, if it is no
// incident or one of a later version.
std::string explain_incident(std::string_view content, std::string_view source);

}  // namespace lockstep
