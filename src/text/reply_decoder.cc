#include "text/reply_decoder.h"

#include <utility>

namespace lockstep {

ReplyDecoder::ReplyDecoder(const Tokenizer& tokenizer, ReplyOptions options)
    : tokenizer_(tokenizer),
      options_(std::move(options)),
      reasoning_(options_.format, options_.reasoning_output == ReasoningOutput::kInContent),
      stops_(options_.stop, options_.keep_stop),
      calls_(reply::make_call_reader(options_.format, writer_)) {}

bool ReplyDecoder::push(Token token, std::vector<ReplyDelta>& deltas) {
  if (matched_stop()) return false;
  ++tokens_;
  const bool reasoning_had_ended = reasoning_.ended();
  write(reasoning_.push(characters_.push(visible_bytes(token))));
  if (reasoning_.began() && !reasoning_had_ended) reasoning_tokens_ = tokens_;
  writer_.move_to(deltas);
  return !matched_stop();
}

void ReplyDecoder::finish(std::vector<ReplyDelta>& deltas) {
  // Half a character of a marker that was cut short is dropped with the rest of that marker.
  if (!calls_ || !calls_->is_inside_marker()) write(reasoning_.push(characters_.finish()));
  write(reasoning_.finish());
  write_answer(stops_.finish());
  if (calls_) calls_->finish();
  writer_.finish();
  writer_.move_to(deltas);
}

std::string_view ReplyDecoder::visible_bytes(Token token) const {
  const std::string_view bytes = tokenizer_.bytes(token);
  if (!options_.skip_special_tokens || !tokenizer_.is_special(token)) return bytes;
  return reasoning_.is_markup(bytes) || (calls_ && calls_->is_markup(bytes)) ? bytes : "";
}

void ReplyDecoder::write(const reply::ReasoningSplitter::Parts& parts) {
  using enum ReplyDelta::Kind;
  if (options_.reasoning_output != ReasoningOutput::kOmitted) {
    const bool separate = options_.reasoning_output == ReasoningOutput::kSeparate;
    writer_.write(separate ? kReasoning : kContent, parts.reasoning);
  }
  write_answer(stops_.push(parts.answer));
}

void ReplyDecoder::write_answer(std::string_view text) {
  if (!calls_) return writer_.write(ReplyDelta::Kind::kContent, text);
  if (options_.calls_or_content && writer_.has_prose()) return calls_->push_as_content(text);
  calls_->push(text);
}

}  // namespace lockstep
