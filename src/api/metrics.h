#pragma once

#include <memory>
#include <string>
#include <vector>

#include "api/sequence.h"
#include "api/server_options.h"
#include "plan/engine.h"

namespace lockstep {

// Prometheus metrics under SGLang's or vLLM's names. Any thread may call any method. Times are in
// seconds, and the first token's and the whole request's count from submission.
class Metrics {
 public:
  Metrics(MetricNames names, const std::string& model_name);
  ~Metrics();

  void count_admission(double wait);
  void count_prompt(const ReplySequence& sequence);  // Once it has been through the model.
  void count_first_token(double wait, double since_admission);
  void count_later_token(double gap);
  void count_verification(Verification verification);
  void count_ending(const ReplySequence& sequence, double decode_time);

  void follow_cells(const std::vector<RoutedCell>& cells);  // Of a router, before a scrape.

  // In Prometheus's text format.
  std::string scrape(const CellStatus& cell);

 private:
  struct Instruments;
  std::unique_ptr<Instruments> instruments_;
};

}  // namespace lockstep
