#include "text/reply_decoder.h"

#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/delta_writer.h"
#include "text/reply/reasoning.h"
#include "text/utf8.h"

namespace lockstep {

class ReplyDecoder::Stages {
 public:
  Stages(const Tokenizer& tokenizer, ReplyOptions options)
      : tokenizer_(tokenizer),
        skip_special_tokens_(options.skip_special_tokens),
        calls_or_content_(options.calls_or_content),
        reasoning_output_(options.reasoning_output),
        reasoning_(options.format.reasoning, reasoning_output_ == ReasoningOutput::kInContent),
        stops_(std::move(options.stop), options.keep_stop),
        calls_(reply::make_call_reader(options.format.tool_calls, writer_)) {}

  void push(Token token) {
    if (stops_.matched()) return;
    ++tokens_;
    const bool reasoning_had_ended = reasoning_.ended();
    write(reasoning_.push(characters_.push(visible_bytes(token))));
    if (reasoning_.began() && !reasoning_had_ended) reasoning_tokens_ = tokens_;
  }

  void finish() {
    // Half a character of a marker that was cut short is dropped with the rest of that marker.
    if (!calls_ || !calls_->is_inside_marker()) write(reasoning_.push(characters_.finish()));
    write(reasoning_.finish());
    write_answer(stops_.finish());
    if (calls_) calls_->finish();
    writer_.finish();
  }

  const StopScanner& stops() const { return stops_; }
  reply::DeltaWriter& writer() { return writer_; }
  int32_t reasoning_tokens() const { return reasoning_tokens_; }

 private:
  std::string_view visible_bytes(Token token) const {
    const std::string_view bytes = tokenizer_.bytes(token);
    if (!skip_special_tokens_ || !tokenizer_.is_special(token)) return bytes;
    return reasoning_.is_markup(bytes) || (calls_ && calls_->is_markup(bytes)) ? bytes : "";
  }

  void write(const reply::ReasoningSplitter::Parts& parts) {
    using enum ReplyDelta::Kind;
    if (reasoning_output_ != ReasoningOutput::kOmitted) {
      const bool separate = reasoning_output_ == ReasoningOutput::kSeparate;
      writer_.write(separate ? kReasoning : kContent, parts.reasoning);
    }
    write_answer(stops_.push(parts.answer));
  }

  void write_answer(std::string_view text) {
    if (!calls_) return writer_.write(ReplyDelta::Kind::kContent, text);
    calls_or_content_&& writer_.has_prose() ? calls_->push_as_content(text) : calls_->push(text);
  }

  const Tokenizer& tokenizer_;
  bool skip_special_tokens_;
  bool calls_or_content_;
  ReasoningOutput reasoning_output_;
  int32_t tokens_ = 0;
  int32_t reasoning_tokens_ = 0;

  Utf8Stream characters_;
  reply::ReasoningSplitter reasoning_;
  StopScanner stops_;
  reply::DeltaWriter writer_;
  std::unique_ptr<reply::CallReader> calls_;  // Null if the reply can have none.
};

ReplyDecoder::ReplyDecoder(const Tokenizer& tokenizer, ReplyOptions options)
    : stages_(std::make_unique<Stages>(tokenizer, std::move(options))) {}

ReplyDecoder::ReplyDecoder(ReplyDecoder&&) noexcept = default;
ReplyDecoder& ReplyDecoder::operator=(ReplyDecoder&&) noexcept = default;
ReplyDecoder::~ReplyDecoder() = default;

bool ReplyDecoder::push(Token token, std::vector<ReplyDelta>& deltas) {
  stages_->push(token);
  stages_->writer().move_to(deltas);
  return !matched_stop();
}

void ReplyDecoder::finish(std::vector<ReplyDelta>& deltas) {
  stages_->finish();
  stages_->writer().move_to(deltas);
}

const std::optional<std::string>& ReplyDecoder::matched_stop() const {
  return stages_->stops().matched();
}

int32_t ReplyDecoder::reasoning_tokens() const {
  return stages_->reasoning_tokens();
}

bool ReplyDecoder::made_tool_calls() const {
  return stages_->writer().made_tool_calls();
}

}  // namespace lockstep
