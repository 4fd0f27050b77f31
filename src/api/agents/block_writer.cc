#include "api/agents/block_writer.h"

#include <utility>

#include "text/reply/json_text.h"
#include "text/utf8.h"

namespace lockstep {

bool is_json_object(std::string_view text) {
  return reply::is_json(text) && trim_start(text).starts_with('{');
}

BlockWriter::BlockWriter(Front& front, bool several_calls)
    : front_(front),
      id_stem_(front.draw_id().substr(0, 20)),
      max_calls_(several_calls ? INT32_MAX : 1) {}

// The stream starts with the first token, since the count of cached tokens is not known before.
void BlockWriter::write_events(const ReplySequence& sequence, const SequenceDelta& gain,
                               std::string& events) {
  using enum ReplyDelta::Kind;
  if (!std::exchange(started_, true)) write_start(sequence, events);
  for (const ReplyDelta& delta : gain.deltas) {
    if (delta.tool_index >= max_calls_) continue;
    if (delta.kind == kToolName) {
      open_block({OutputBlock::Kind::kCall, delta.text}, events);
      continue;
    }
    if (delta.kind != kToolArguments) {
      const auto kind =
          delta.kind == kContent ? OutputBlock::Kind::kText : OutputBlock::Kind::kReasoning;
      if (blocks_.empty() || blocks_.back().kind != kind) open_block({kind}, events);
    }
    blocks_.back().text += delta.text;
    output_bytes_ += delta.text.size();
    write_block_delta(delta.text, events);
  }
}

void BlockWriter::open_block(OutputBlock block, std::string& events) {
  if (!blocks_.empty()) write_block_end(events);
  blocks_.push_back(std::move(block));
  write_block_start(events);
}

// After a failure the open block gets no end, so that no client acts on half a call.
void BlockWriter::end_stream(std::span<const ReplySequence> all,
                             const std::optional<std::string>& failure, std::string& events) {
  const ReplySequence& sequence = all.front();
  if (!std::exchange(started_, true)) write_start(sequence, events);
  const bool has_failed = failure || sequence.ending == FinishReason::kAborted;
  cut_short_ = has_failed || sequence.ending == FinishReason::kLength;
  if (has_failed)
    return write_failure(sequence, failure.value_or("the request was aborted"), events);
  if (!blocks_.empty()) write_block_end(events);
  write_end(sequence, events);
}

std::string BlockWriter::whole(std::span<const ReplySequence> all) {
  using enum OutputBlock::Kind;
  const ReplySequence& sequence = all.front();
  const Reply& reply = sequence.reply;
  if (!reply.reasoning.empty()) blocks_.push_back({kReasoning, "", reply.reasoning});
  if (!reply.content.empty()) blocks_.push_back({kText, "", reply.content});
  for (int32_t i = 0; i < std::ssize(reply.tool_calls) && i < max_calls_; ++i) {
    blocks_.push_back({kCall, reply.tool_calls[i].name, reply.tool_calls[i].arguments});
  }
  cut_short_ =
      sequence.ending == FinishReason::kLength || sequence.ending == FinishReason::kAborted;
  return json_object([&](JsonWriter& json) { write_reply(json, sequence); });
}

std::string BlockWriter::block_id(std::string_view prefix, size_t index) const {
  return fmt::format("{}_{}{:04x}", prefix, id_stem_, index);
}

}  // namespace lockstep
