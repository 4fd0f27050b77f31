// The first byte picks a message of a router's link. The rest is XORed onto a sound one of that
// kind, since chance would seldom get past the first count in it.
#include <array>

#include "fuzz/fuzz.h"
#include "router/messages.h"

namespace lockstep::test {
namespace {

constexpr RequestLimits kLimits{.vocab_size = 100, .context_length = 64, .cache_tokens = 64};

// Nothing if it is refused as it should be. Whatever is accepted must survive being passed on.
template <class Message>
std::optional<Message> receive(Message (*decode)(std::string_view), const Message& sound,
                               std::string_view changes) {
  std::optional<Message> message;
  try {
    message = decode(altered(router::encode(sound), changes));
  } catch (const Error& error) {
    LOCKSTEP_CHECK(error.kind() == ErrorKind::kPeer && !changes.empty());
    return std::nullopt;
  }
  const std::string again = router::encode(*message);
  LOCKSTEP_CHECK(router::encode(decode(again)) == again);
  return message;
}

router::Report sound_report() {
  router::Report report{.limits = kLimits};
  report.status.ranks.resize(2);
  report.status.incidents.resize(1);
  return report;
}

void submit(std::string_view changes) {
  router::Submit sound{.request = {.prompt = {1, 2, 3}, .max_tokens = 8}};
  sound.request.earlier_output = {4};
  sound.request.sampling.stop_tokens = {5};
  sound.request.sampling.logit_bias = {{6, 1}};
  const auto message = receive<router::ToCell>(router::decode_to_cell, sound, changes);
  const auto* sent = message ? std::get_if<router::Submit>(&*message) : nullptr;
  if (sent == nullptr) return;

  const Request& request = sent->request;
  router::check_linked_request(request, kLimits);
  // Ranks use each of these as an index.
  const auto is_token = [](Token token) { return token >= 0 && token < kLimits.vocab_size; };
  LOCKSTEP_CHECK(std::ranges::all_of(request.prompt, is_token));
  LOCKSTEP_CHECK(std::ranges::all_of(request.earlier_output, is_token));
  LOCKSTEP_CHECK(std::ranges::all_of(request.sampling.stop_tokens, is_token));
  LOCKSTEP_CHECK(std::ranges::all_of(request.sampling.logit_bias, is_token, &TokenValue::token));
}

void updates(std::string_view changes) {
  std::vector<router::Update> sound(2);
  sound[0].tokens = {ScoredToken{}, ScoredToken{}};
  receive<router::FromCell>(router::decode_from_cell, sound, changes);
}

void report(std::string_view changes) {
  receive<router::FromCell>(router::decode_from_cell, sound_report(), changes);
}

void prefill_cells(std::string_view changes) {
  receive<router::ToCell>(router::decode_to_cell, router::PrefillCells{{"a:1", "b:2"}}, changes);
}

void description(std::string_view changes) {
  receive(router::decode_description, {.tokenizer = "digest", .report = sound_report()}, changes);
}

}  // namespace

void fuzz_link(std::string_view input) {
  constexpr std::array kTargets = {submit, updates, report, prefill_cells, description};
  const size_t choice = take_choice(input, kTargets.size());
  kTargets.at(choice)(input);
}

}  // namespace lockstep::test
