#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "api/sequence.h"

namespace lockstep {

// Puts sequences into one route's shapes.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual void write_events(const ReplySequence& sequence, const SequenceDelta& gain,
                            std::string& events) = 0;
  virtual void write_last_events(std::span<const ReplySequence> /*all*/, std::string& /*events*/) {}
  virtual std::string whole(std::span<const ReplySequence> all) = 0;
};

// A request to any of the generating routes, read and checked.
struct CompletionRequest {
  std::string id;  // Aborts all its orders.
  std::vector<SequenceRequest> orders;
  bool stream = false;
  std::unique_ptr<ReplyWriter> writer;
};

}  // namespace lockstep
