#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

// What a client saw of one streamed request. Times are in seconds since it was sent.
struct StreamRecord {
  std::vector<double> outputs;  // When each event that had output came.
  double seconds = 0;           // Until the end.
  int64_t prompt_tokens = 0;
  int64_t output_tokens = 0;
  std::string error;  // Empty if it succeeded.
};

// Failed requests are counted, and take no part in the rates and percentiles.
std::string load_table(const std::vector<StreamRecord>& records, double seconds);
std::string load_json(const std::vector<StreamRecord>& records, double seconds);

}  // namespace lockstep
