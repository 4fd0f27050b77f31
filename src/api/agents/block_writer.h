#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "api/completion_request.h"
#include "api/json_writer.h"

namespace lockstep {

// A run of output of one kind: a content block of the Messages API, or an output item of the
// Responses API.
struct OutputBlock {
  enum class Kind : uint8_t { kReasoning, kText, kCall };

  Kind kind = Kind::kText;
  std::string name;  // Of a call's tool.
  std::string text;  // Of a call, its arguments.
};

bool is_json_object(std::string_view text);

// Cuts the one sequence of a request into blocks, of which a stream has one open at a time.
class BlockWriter : public ReplyWriter {
 public:
  void write_events(const ReplySequence& sequence, const SequenceDelta& gain,
                    std::string& events) final;
  void end_stream(std::span<const ReplySequence> all, const std::optional<std::string>& failure,
                  std::string& events) final;
  std::string whole(std::span<const ReplySequence> all) final;

 protected:
  BlockWriter(Front& front, bool several_calls);

  // The events of a stream. Those of a block are about the last of blocks().
  virtual void write_start(const ReplySequence& sequence, std::string& events) = 0;
  virtual void write_block_start(std::string& events) = 0;
  virtual void write_block_delta(std::string_view text, std::string& events) = 0;
  virtual void write_block_end(std::string& events) = 0;
  virtual void write_end(const ReplySequence& sequence, std::string& events) = 0;
  virtual void write_failure(const ReplySequence& sequence, const std::string& message,
                             std::string& events) = 0;
  // The members of a whole reply.
  virtual void write_reply(JsonWriter& json, const ReplySequence& sequence) const = 0;

  const Front& front() const { return front_; }
  const std::vector<OutputBlock>& blocks() const { return blocks_; }
  size_t last_index() const { return blocks_.size() - 1; }
  size_t output_bytes() const { return output_bytes_; }
  // Whether the reply has ended inside that block, and not by the model's choice.
  bool is_cut_short(size_t index) const { return cut_short_ && index == last_index(); }
  std::string block_id(std::string_view prefix, size_t index) const;  // Unique across replies.

  // A server-sent event that is named after its "type".
  static void append_typed_event(std::string& events, std::string_view type,
                                 const auto& write_members) {
    events.append("event: ").append(type) += '\n';
    append_event(events, [&](JsonWriter& json) {
      json.member("type", type);
      write_members(json);
    });
  }

 private:
  void open_block(OutputBlock block, std::string& events);

  const Front& front_;
  std::string id_stem_;
  int32_t max_calls_;
  std::vector<OutputBlock> blocks_;
  size_t output_bytes_ = 0;
  bool started_ = false;
  bool cut_short_ = false;
};

}  // namespace lockstep
