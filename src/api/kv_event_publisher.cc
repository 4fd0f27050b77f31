#include "api/kv_event_publisher.h"

#include <sys/eventfd.h>

#include <cerrno>
#include <charconv>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "api/libzmq.h"
#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/units.h"

namespace lockstep {
namespace {

constexpr Milliseconds kGatheringTime{2};              // So that a step's events share one batch.
constexpr size_t kMaxReplayBytes = size_t{256} << 20;  // Of all lanes together.
constexpr int64_t kMaxIncomingFrameBytes = 4096;
constexpr int kLingerMilliseconds = 200;
constexpr uint64_t kEndOfReplay = UINT64_MAX;  // The engines' -1.

// A frame. Its copies share the bytes.
class ZmqFrame {
 public:
  explicit ZmqFrame(std::string_view bytes = "") {
    LOCKSTEP_CHECK(libzmq().msg_init_size(&message_, bytes.size()) == 0);
    std::memcpy(libzmq().msg_data(&message_), bytes.data(), bytes.size());
  }
  ZmqFrame(const ZmqFrame& other) : ZmqFrame() { libzmq().msg_copy(&message_, &other.message_); }
  ZmqFrame& operator=(const ZmqFrame&) = delete;
  ~ZmqFrame() { libzmq().msg_close(&message_); }

  std::string_view bytes() const {
    return {static_cast<const char*>(libzmq().msg_data(&message_)), libzmq().msg_size(&message_)};
  }
  zmq_msg_t* get() { return &message_; }

 private:
  mutable zmq_msg_t message_{};  // ZeroMQ counts references in it.
};

class ZmqSocket {
 public:
  ZmqSocket(void* context, int type, const std::string& endpoint, bool binds, int high_water_mark)
      : socket_(libzmq().socket(context, type), libzmq().close) {
    const bool opened = socket_ && set(ZMQ_SNDHWM, high_water_mark) &&
                        set(ZMQ_LINGER, kLingerMilliseconds) &&
                        set(ZMQ_MAXMSGSIZE, kMaxIncomingFrameBytes) &&
                        set(ZMQ_IPV6, endpoint.find('[') != std::string::npos ? 1 : 0) &&
                        (binds ? libzmq().bind : libzmq().connect)(get(), endpoint.c_str()) == 0;
    if (opened) return;
    fail_input("--kv-events-config: cannot {} {}: {}", binds ? "listen on" : "connect to", endpoint,
               libzmq().strerror(errno));
  }

  void* get() const { return socket_.get(); }

  // PUB and ROUTER sockets drop the whole message for a peer that is too far behind.
  void send(std::initializer_list<ZmqFrame> frames) const {
    for (const ZmqFrame& frame : frames) {
      const int more = &frame + 1 == frames.end() ? 0 : ZMQ_SNDMORE;
      libzmq().msg_send(ZmqFrame(frame).get(), get(), ZMQ_DONTWAIT | more);
    }
  }

  // The frames of one message, or none if there is none or it has more than `most`.
  std::vector<ZmqFrame> receive(size_t most) const {
    std::vector<ZmqFrame> frames;
    for (ZmqFrame frame; libzmq().msg_recv(frame.get(), get(), ZMQ_DONTWAIT) >= 0;) {
      if (frames.size() <= most) frames.push_back(frame);
      if (libzmq().msg_more(frame.get()) == 0) break;
    }
    if (frames.size() > most) frames.clear();
    return frames;
  }

 private:
  bool set(int option, auto value) const {
    return libzmq().setsockopt(get(), option, &value, sizeof(value)) == 0;
  }

  std::unique_ptr<void, int (*)(void*)> socket_;
};

ZmqFrame big_endian_frame(uint64_t number) {
  std::string bytes;
  for (int shift = 56; shift >= 0; shift -= 8) bytes += static_cast<char>(number >> shift);
  return ZmqFrame(bytes);
}

// As in the engines, each data-parallel rank adds its number to the port.
std::string endpoint_of_rank(const std::string& endpoint, int32_t rank) {
  if (endpoint.starts_with("ipc://")) {
    return rank == 0 ? endpoint : fmt::format("{}_dp{}", endpoint, rank);
  }
  const size_t digits = endpoint.rfind(':') + 1;
  const char* const end = endpoint.data() + endpoint.size();
  uint16_t port = 0;
  const bool has_port = std::from_chars(endpoint.data() + digits, end, port).ptr == end && port > 0;
  if (!endpoint.starts_with("tcp://") || !has_port || port + rank > UINT16_MAX) {
    fail_input(
        "--kv-events-config has the endpoint '{}': it must be ipc://PATH or tcp://HOST:PORT, with "
        "room above PORT for each data-parallel rank",
        endpoint);
  }
  return fmt::format("{}{}", endpoint.substr(0, digits), port + rank);
}

// The engines listen on a wildcard or a path, and connect to anything else.
bool is_own_endpoint(std::string_view endpoint) {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"*", "::", "//0.0.0.0", "ipc://"},
      [&](auto mark) { return endpoint.find(mark) != endpoint.npos; });
}

// vLLM's hashes are unsigned and SGLang's signed; 63 bits are both.
uint64_t published_hash(uint64_t hash) {
  return hash >> 1;
}

// Whether one message can stand for both events.
bool continues_event(const KvEvent& last, const KvEvent& next) {
  return next.kind == last.kind && next.on_host == last.on_host &&
         (next.kind != KvEvent::Kind::kStored || next.parent_hash == last.hash);
}

Json encode_events(const std::vector<KvEvent>& events, const std::string& host_medium) {
  using enum KvEvent::Kind;
  Json list = Json::array();
  const KvEvent* last = nullptr;
  for (const KvEvent& event : events) {
    const bool is_new = last == nullptr || !continues_event(*last, event);
    last = &event;
    const std::string medium = event.on_host ? host_medium : "GPU";
    if (is_new && event.kind == kCleared) {
      list.push_back({{"type", "AllBlocksCleared"}});
    } else if (is_new && event.kind == kRemoved) {
      list.push_back({{"type", "BlockRemoved"}, {"block_hashes", {}}, {"medium", medium}});
    } else if (is_new) {
      const Json parent = event.parent_hash ? Json(published_hash(*event.parent_hash)) : Json();
      list.push_back({{"type", "BlockStored"},
                      {"block_hashes", {}},
                      {"parent_block_hash", parent},
                      {"token_ids", {}},
                      {"block_size", event.tokens.size()},
                      {"lora_id", nullptr},
                      {"medium", medium},
                      {"lora_name", nullptr}});
    }
    if (event.kind != kCleared) list.back()["block_hashes"].push_back(published_hash(event.hash));
    for (const Token token : event.tokens) list.back()["token_ids"].push_back(token);
  }
  return list;
}

// The sockets and the recent batches of one lane.
class KvEventStream {
 public:
  KvEventStream(void* context, const KvEventsConfig& config, int32_t rank, size_t max_replay_bytes)
      : rank_(rank),
        topic_(config.topic),
        max_batches_(config.replay_endpoint.empty() ? 0 : config.buffer_steps),
        max_bytes_(max_replay_bytes),
        live_(context, ZMQ_PUB, endpoint_of_rank(config.endpoint, rank),
              config.bind.value_or(is_own_endpoint(config.endpoint)), config.hwm) {
    if (config.replay_endpoint.empty()) return;
    // ZeroMQ learns late how much a peer has read, so one replay's worth would be too little room.
    replay_.emplace(context, ZMQ_ROUTER, endpoint_of_rank(config.replay_endpoint, rank), true,
                    2 * (config.buffer_steps + 1));
  }

  const std::optional<ZmqSocket>& replay_socket() const { return replay_; }

  void send(Json events) {
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    std::string payload;
    Json::to_msgpack(Json::array({now.count(), std::move(events), rank_}), payload);
    live_.send({topic_, big_endian_frame(next_number_++), batches_.emplace_back(payload)});
    bytes_ += payload.size();
    for (; batches_.size() > max_batches_ || bytes_ > max_bytes_; batches_.pop_front()) {
      bytes_ -= batches_.front().bytes().size();
    }
  }

  // A request is the peer's identity, an empty frame, and the number of the first batch.
  void answer_replay() const {
    const std::vector<ZmqFrame> request = replay_ ? replay_->receive(3) : std::vector<ZmqFrame>();
    if (request.size() != 3 || request[2].bytes().size() != sizeof(uint64_t)) return;
    uint64_t first = 0;
    for (const char byte : request[2].bytes()) first = first << 8 | static_cast<uint8_t>(byte);
    const uint64_t oldest = next_number_ - batches_.size();
    const ZmqFrame empty;
    for (uint64_t number = std::max(first, oldest); number < next_number_; ++number) {
      replay_->send(
          {request[0], empty, topic_, big_endian_frame(number), batches_[number - oldest]});
    }
    replay_->send({request[0], empty, empty, big_endian_frame(kEndOfReplay), empty});
  }

 private:
  int32_t rank_;
  ZmqFrame topic_;
  size_t max_batches_;
  size_t max_bytes_;
  ZmqSocket live_;
  std::optional<ZmqSocket> replay_;
  std::deque<ZmqFrame> batches_;
  size_t bytes_ = 0;  // Of those.
  uint64_t next_number_ = 0;
};

}  // namespace

class KvEventPublisher::Worker {
 public:
  Worker(const KvEventsConfig& config, int32_t lanes, std::string host_medium)
      : host_medium_(std::move(host_medium)),
        max_queued_(config.max_queue_size),
        bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
        context_(libzmq().ctx_new(), libzmq().ctx_term),
        queues_(lanes) {
    if (!bell_.valid() || !context_) fail_errno("cannot set up the publisher of KV events");
    libzmq().ctx_set(context_.get(), ZMQ_MAX_SOCKETS, 2 * lanes);
    for (int32_t lane = 0; lane < lanes; ++lane) {
      streams_.emplace_back(context_.get(), config, config.first_rank + lane,
                            kMaxReplayBytes / lanes);
    }
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }

  ~Worker() {
    thread_.request_stop();
    eventfd_write(bell_.get(), 1);
  }

  // With the queue full, subscribers are told to forget everything: a router that knows too little
  // only misses a cache, while one that missed a removal would be wrong for good.
  void publish(KvEvent event) {
    const std::lock_guard lock(mutex_);
    if (queued_ == 0) eventfd_write(bell_.get(), 1);
    if (queued_ == max_queued_) {
      for (std::vector<KvEvent>& queue : queues_) queue.assign(1, {KvEvent::Kind::kCleared});
      queued_ = 0;
      has_overflowed_ = true;
    }
    ++queued_;
    queues_.at(event.lane).push_back(std::move(event));
  }

 private:
  void run(const std::stop_token& stop) {
    std::vector<zmq_pollitem_t> items = {{nullptr, bell_.get(), ZMQ_POLLIN, 0}};
    for (const KvEventStream& stream : streams_) {
      if (const auto& socket = stream.replay_socket())
        items.push_back({socket->get(), 0, ZMQ_POLLIN, 0});
    }
    while (!stop.stop_requested()) {
      libzmq().poll(items.data(), static_cast<int>(items.size()), -1);
      if (eventfd_t rings = 0; eventfd_read(bell_.get(), &rings) == 0) {
        std::this_thread::sleep_for(kGatheringTime);
        send_queued();
      }
      for (size_t i = 1; i < items.size(); ++i) {
        if (items[i].revents != 0) streams_[i - 1].answer_replay();
      }
    }
    send_queued();
  }

  void send_queued() {
    std::vector<std::vector<KvEvent>> queues(streams_.size());
    std::unique_lock lock(mutex_);
    queues.swap(queues_);
    queued_ = 0;
    const bool has_overflowed = std::exchange(has_overflowed_, false);
    lock.unlock();
    if (has_overflowed)
      log::warning("KV events were lost: raise max_queue_size in --kv-events-config");
    for (size_t lane = 0; lane < queues.size(); ++lane) {
      if (!queues[lane].empty()) streams_[lane].send(encode_events(queues[lane], host_medium_));
    }
  }

  std::string host_medium_;
  int32_t max_queued_;
  UniqueFd bell_;
  std::unique_ptr<void, int (*)(void*)> context_;
  std::deque<KvEventStream> streams_;  // By lane. Once it runs, only the thread uses them.

  std::mutex mutex_;                          // Guards the next three.
  std::vector<std::vector<KvEvent>> queues_;  // By lane.
  int32_t queued_ = 0;
  bool has_overflowed_ = false;

  std::jthread thread_;  // Last, so that it ends first.
};

KvEventPublisher::KvEventPublisher(const KvEventsConfig& config, int32_t lanes,
                                   std::string host_medium)
    : worker_(std::make_unique<Worker>(config, lanes, std::move(host_medium))) {}

KvEventPublisher::~KvEventPublisher() = default;

void KvEventPublisher::publish(KvEvent event) {
  worker_->publish(std::move(event));
}

}  // namespace lockstep
