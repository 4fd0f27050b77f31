#include "api/pending_responses.h"

#include <utility>

#include "api/generation.h"

namespace lockstep {
namespace {

constexpr int kUnavailable = 503;
// A large batch can gain megabytes of events at once, while other streams wait for their turn.
constexpr size_t kEventBytesPerTurn = size_t{64} << 10;

class CompletionResponse : public PendingResponse {
 public:
  CompletionResponse(CompletionRequest request, Front& front, Wake wake)
      : streams_(request.stream),
        repeats_history_(request.stream && request.events_are_cumulative),
        writer_(std::move(request.writer)),
        generation_(front, std::move(request.id), std::move(request.sequences), std::move(wake)) {}

  bool streams() const override { return streams_; }

  bool advance(std::string& events) override {
    if (!streams_) {
      generation_.advance();
      return generation_.done();
    }
    if (written_ == gains_.size()) {
      gains_ = generation_.advance();
      written_ = 0;
    }
    const std::span<const ReplySequence> sequences = generation_.sequences();
    for (; written_ < gains_.size(); ++written_) {
      if (events.size() >= kEventBytesPerTurn) return false;
      writer_->write_events(sequences[gains_[written_].index], gains_[written_], events);
    }
    if (!generation_.done()) return false;
    writer_->end_stream(sequences, generation_.failure(), events);
    return true;
  }

  HttpResponse result() override {
    if (const auto& failure = generation_.failure()) return error_response(kUnavailable, *failure);
    return json_response(writer_->whole(generation_.sequences()));
  }

  size_t bytes_to_advance() override {
    if (written_ == gains_.size()) {
      gains_bytes_ = generation_.bytes_to_advance() +
                     (repeats_history_ ? bytes_held() : writer_->bytes_repeated());
    }
    return gains_bytes_;
  }

  size_t bytes_held() const override {
    return generation_.bytes_held() + writer_->bytes_repeated();
  }

 private:
  bool streams_;
  bool repeats_history_;
  std::unique_ptr<ReplyWriter> writer_;
  Generation generation_;
  std::vector<SequenceDelta> gains_;
  size_t written_ = 0;  // Of `gains_`.
  size_t gains_bytes_ = 0;
};

class HealthProbe : public PendingResponse {
 public:
  HealthProbe(Front& front, Wake wake)
      : front_(front),
        generation_(front, front.draw_id(), {{.request = {.prompt = {0}, .max_tokens = 1}}},
                    std::move(wake)) {}

  bool streams() const override { return false; }

  bool advance(std::string& /*events*/) override {
    constexpr double kTimeoutSeconds = 20;
    generation_.advance();
    return healthy() || generation_.done() || seconds_since(start_) > kTimeoutSeconds;
  }

  HttpResponse result() override { return {.status = healthy() ? 200 : kUnavailable}; }

 private:
  bool healthy() const { return front_.last_output() >= start_; }

  const Front& front_;
  Clock::time_point start_ = Clock::now();
  Generation generation_;
};

}  // namespace

void ReplyWriter::end_stream(std::span<const ReplySequence> all,
                             const std::optional<std::string>& failure, std::string& events) {
  if (failure) {
    events += "data: " + error_json(ErrorFormat::kSglang, kUnavailable, {*failure}) + "\n\n";
  } else {
    write_last_events(all, events);
  }
  events += "data: [DONE]\n\n";
}

std::unique_ptr<PendingResponse> start_completion(CompletionRequest request, Front& front,
                                                  Wake wake) {
  return std::make_unique<CompletionResponse>(std::move(request), front, std::move(wake));
}

std::unique_ptr<PendingResponse> start_health_probe(Front& front, Wake wake) {
  return std::make_unique<HealthProbe>(front, std::move(wake));
}

}  // namespace lockstep
