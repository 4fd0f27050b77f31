#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "plan/request.h"

namespace lockstep {

// A request with the output that its client has been sent, from which another scheduler can
// continue it and repeat nothing. A leader keeps one across restarts, and a router across cells.
class ResumableRequest {
 public:
  explicit ResumableRequest(Request request) : request_(std::move(request)) {}

  // As it is to be submitted next.
  const Request& request() const { return request_; }
  int32_t interruptions() const { return interruptions_; }

  // Call it for each submission.
  void begin_attempt();
  // Takes in an update of the present attempt, and makes its counts those of the whole request.
  void record(RequestUpdate& update);
  // The last update, where no scheduler gives one.
  RequestUpdate ending(RequestId id, Finish finish, std::string error = {}) const;
  // Counts an attempt that `reason` has cut short. Returns the request's error if that is one too
  // many.
  std::optional<std::string> interrupt(int32_t max_replays, const std::string& reason);

 private:
  Request request_;
  int32_t interruptions_ = 0;
  int32_t retractions_ = 0;
  int32_t earlier_retractions_ = 0;  // Before the present attempt.
  bool continues_output_ = false;
};

}  // namespace lockstep
