#pragma once

#include <string>
#include <vector>

#include "bench/runner.h"
#include "control/rank_messages.h"
#include "program/program.h"

namespace lockstep {

// Sets measurements beside the time that reading their bytes takes at the measured bandwidth.
class BenchReport {
 public:
  // `program` and `device` are those of lane 0's sampling rank. The first two outlive it.
  BenchReport(const Layout& layout, const Program& program, DeviceReport device);

  void add(Measurement measurement);

  std::string table() const;
  std::string profile() const;  // Ops of the same name in different layers are summed.
  std::string json() const;
  std::string trace() const;  // In Chrome's format: the middle step of each measurement.

 private:
  struct Entry {
    Measurement measurement;
    // Means over the steps.
    std::vector<double> op_floors;  // Microseconds.
    std::vector<double> op_times;   // Microseconds; all 0 without profiling.
    std::vector<double> experts_touched;

    double tokens_per_second() const;
    double ceiling() const;
    double acceptance_length() const;
    std::string title() const;
  };

  std::string speculation() const;

  const Layout& layout_;
  const Program& program_;
  DeviceReport device_;
  std::vector<Entry> entries_;
};

}  // namespace lockstep
