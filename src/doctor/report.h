#pragma once

#include <string>
#include <vector>

#include "doctor/links.h"

namespace lockstep::checkup {

struct Report {
  struct Row {
    preflight::Finding finding;
    std::vector<int> nodes;  // Those that found it. Empty if it concerns the whole job.
  };

  // Nodes with the same finding share a row, and the rows of a check stay together.
  void add(const preflight::Finding& finding, std::optional<int> node = {});
  int count(preflight::Status status) const;

  std::string text() const;
  std::string json() const;

  std::vector<preflight::Member> members;
  std::vector<Row> rows;
  std::vector<Link> links;
  bool on_gpus = false;  // Of the links.
};

}  // namespace lockstep::checkup
