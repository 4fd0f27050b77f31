#include "api/offline.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "api/completion_request.h"
#include "api/generation.h"

namespace lockstep {
namespace {

struct OpenRequest {
  OfflineFront::Receiver receiver;
  std::unique_ptr<ReplyWriter> writer;
  std::unique_ptr<Generation> generation;

  // Returns whether the request has ended.
  bool advance() const {
    for (const SequenceDelta& gain : generation->advance()) {
      const std::string text = gain.content();
      if (receiver.on_text && gain.index == 0 && !text.empty()) receiver.on_text(text);
    }
    if (!generation->done()) return false;
    if (generation->failure()) {
      if (receiver.on_failure) receiver.on_failure(*generation->failure());
    } else if (receiver.on_reply) {
      receiver.on_reply(writer->whole(generation->sequences()));
    }
    return true;
  }
};

}  // namespace

struct OfflineFront::State {
  // The caller bounds the queue, with wait().
  State(Engine& engine, ServedModel model)
      : front(engine, std::move(model),
              {.max_open_sequences = INT32_MAX, .max_open_prompt_tokens = INT64_MAX}) {}

  void wake(int64_t number) {
    const std::lock_guard lock(mutex);
    woken.push_back(number);
    has_woken.notify_one();
  }

  std::vector<int64_t> wait_for_wakes() {
    std::unique_lock lock(mutex);
    has_woken.wait(lock, [&] { return !woken.empty(); });
    return std::exchange(woken, {});
  }

  // `requests` is last, so that it is destroyed first and calls wake() no more.
  Front front;
  std::mutex mutex;
  std::condition_variable has_woken;
  std::vector<int64_t> woken;
  std::map<int64_t, OpenRequest> requests;
};

OfflineFront::OfflineFront(Engine& engine, ServedModel model)
    : state_(std::make_unique<State>(engine, std::move(model))) {}

OfflineFront::~OfflineFront() = default;

void OfflineFront::submit(int64_t number, std::string_view body, Receiver receiver) {
  state_->front.seek_seeds(static_cast<uint64_t>(number) << 32);
  CompletionRequest request = read_generate_request(
      JsonDocument(body, "the request", JsonBudget(JsonBudget::kPromptBytes)).root(),
      state_->front);
  state_->front.constrain(request.sequences, grammar::WorkAllowance::kFull);
  auto generation = std::make_unique<Generation>(
      state_->front, std::move(request.id), std::move(request.sequences),
      [state = state_.get(), number] { state->wake(number); });
  state_->requests[number] = {std::move(receiver), std::move(request.writer),
                              std::move(generation)};
}

void OfflineFront::wait(size_t open) {
  while (state_->requests.size() > open) {
    for (const int64_t number : state_->wait_for_wakes()) {
      const auto request = state_->requests.find(number);
      if (request != state_->requests.end() && request->second.advance())
        state_->requests.erase(request);
    }
  }
}

}  // namespace lockstep
