#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "control/rank_page.h"
#include "model/model.h"
#include "worker/fault_injector.h"

namespace lockstep {

// Passes weights on to the backend, and writes into the rank's page the file and tensor of the
// first slice that is still unread. The verdict on a rank that hangs in a read names them.
class LoadWatch final : public WeightSink {
 public:
  // `folder` is empty for dummy weights. The references outlive it.
  LoadWatch(const std::string& folder, const WeightTable& table, WeightSink& backend,
            RankPage& page, FaultInjector& injector);
  ~LoadWatch() override { page_.reading[0] = '\0'; }

  void write(const Block& block, const void* data) override;
  void fill_random(const Block& block, const RandomValues& values) override;

 private:
  struct Part {
    std::string place;
    int64_t rows_left = 0;
  };

  void count(const Block& block);
  void show_next();

  WeightSink& backend_;
  RankPage& page_;
  FaultInjector& injector_;

  std::mutex mutex_;                                        // Guards all below.
  std::vector<Part> parts_;                                 // In the order of the files.
  std::map<std::pair<BufferId, int64_t>, size_t> part_at_;  // By the first row that it fills.
  size_t next_ = 0;
  size_t done_ = 0;
};

}  // namespace lockstep
