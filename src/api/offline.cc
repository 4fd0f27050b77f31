#include "api/offline.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "api/generation.h"
#include "api/job_readers.h"

namespace lockstep {
namespace {

struct OpenJob {
  OfflineFront::Receiver receiver;
  std::unique_ptr<ReplyWriter> writer;
  std::unique_ptr<Generation> generation;

  // Returns whether the job is over.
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

  // Jobs come last, so that they go first and stop waking.
  Front front;
  std::mutex mutex;
  std::condition_variable has_woken;
  std::vector<int64_t> woken;
  int64_t submitted = 0;
  std::map<int64_t, OpenJob> jobs;
};

OfflineFront::OfflineFront(Engine& engine, ServedModel model)
    : state_(std::make_unique<State>(engine, std::move(model))) {}

OfflineFront::~OfflineFront() = default;

void OfflineFront::submit(std::string_view body, Receiver receiver) {
  CompletionRequest job =
      read_generate_job(JsonDocument(body, "the request").root(), state_->front);
  state_->front.constrain(job.orders, /*may_wait=*/true);
  const int64_t number = state_->submitted++;
  auto generation =
      std::make_unique<Generation>(state_->front, std::move(job.id), std::move(job.orders),
                                   [state = state_.get(), number] { state->wake(number); });
  state_->jobs[number] = {std::move(receiver), std::move(job.writer), std::move(generation)};
}

void OfflineFront::wait(size_t open) {
  while (state_->jobs.size() > open) {
    for (const int64_t number : state_->wait_for_wakes()) {
      const auto job = state_->jobs.find(number);
      if (job != state_->jobs.end() && job->second.advance()) state_->jobs.erase(job);
    }
  }
}

}  // namespace lockstep
