#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "api/field.h"
#include "api/front.h"
#include "api/sequence.h"
#include "text/chat.h"

namespace lockstep {

// Writes generated sequences as one route's JSON: as server-sent events, or as a whole reply.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual void write_events(const ReplySequence& sequence, const SequenceDelta& gain,
                            std::string& events) = 0;
  virtual void write_last_events(std::span<const ReplySequence> /*all*/, std::string& /*events*/) {}
  // By default the last events or else the failure, and then [DONE].
  virtual void end_stream(std::span<const ReplySequence> all,
                          const std::optional<std::string>& failure, std::string& events);
  virtual std::string whole(std::span<const ReplySequence> all) = 0;

  // Of the request and the earlier output, how many bytes a reply or an event may repeat.
  virtual size_t bytes_repeated() const { return 0; }
};

// A request to any of the generating routes, read and checked.
struct CompletionRequest {
  std::string id;  // /abort_request with this id ends all of `sequences`.
  std::vector<SequenceRequest> sequences;
  bool stream = false;
  bool events_are_cumulative = false;  // Each event repeats all of its sequence so far.
  std::unique_ptr<ReplyWriter> writer;
};

// One reader for each generating route. It throws an input error for anything that the engine
// would refuse, so that a stream never starts with a 200 and then turns out to be a bad request.
// The result does not refer to `body`, but does to `front`.
CompletionRequest read_chat_request(const Field& body, Front& front);
CompletionRequest read_completion_request(const Field& body, Front& front);
CompletionRequest read_generate_request(const Field& body, Front& front);

// The prompt that /v1/chat/completions makes of `body`.
ChatPrompt render_chat(const Field& body, const Front& front);

}  // namespace lockstep
