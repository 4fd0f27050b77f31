#include "generate/resume_marker.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/log.h"
#include "cluster/facts.h"
#include "generate/batch_file.h"
#include "launch/launch.h"
#include "model/weight_digest.h"

namespace lockstep {
namespace {

using MarkerFields = std::map<std::string, std::string, std::less<>>;

constexpr std::string_view kFormat1 = "lockstep batch 1 ";
constexpr std::string_view kFormat2 = "lockstep batch 2\n";

// Line endings and blank lines make no difference.
std::string digest_of_lines(std::span<const RequestLine> lines) {
  std::string digests;
  for (const RequestLine& line : lines) digests += hex_digest(line.text);
  return hex_digest(digests);
}

void add_model_fields(MarkerFields& fields, const Settings& settings,
                      const PreparedCell& prepared) {
  constexpr std::array kQuantizations = {"", "int8", "int4"};
  const CellSpec& cell = prepared.cell;
  const Layout& layout = cell.layout;
  fields["model config"] = hex_digest(cell.model.config);
  if (!cell.dummy_weights) {
    std::string digests;
    for (const NamedSetting& file : weight_facts(prepared.membership.spec.model_folder))
      digests += file.value;
    fields["set of weights"] = hex_digest(digests);
  }
  if (!settings.model.skip_tokenizer) {
    std::string digests;
    for (const char* name :
         {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}) {
      digests += file_fact(prepared.text_folder, name).value;
    }
    if (file_exists(prepared.text_folder + "/tiktoken.model")) {
      digests += file_fact(prepared.text_folder, "tiktoken.model").value;
    }
    fields["tokenizer"] = hex_digest(digests);
  }
  fields["--quantization"] = prepared.facts.rounds_to_fp8
                                 ? "fp8"
                                 : kQuantizations.at(static_cast<size_t>(layout.quantization));
  fields["--device"] = layout.device == Device::kCuda ? "cuda" : "cpu";
  fields["--dtype"] = cell.float32 ? "float32" : "";
  fields["--kv-cache-dtype"] = name_of(layout.cache_dtype);
  fields["context length"] = std::to_string(layout.limits.context_length);
}

void add_request_fields(MarkerFields& fields, const Settings& settings, const ServedModel& model) {
  const auto add = [&](const char* name, const auto& value) {
    if (value) fields[name] = fmt::format("{}", *value);
  };
  const auto add_unless = [&](const char* name, auto value, auto usual) {
    if (value != usual) fields[name] = fmt::format("{}", value);
  };
  add("--random-seed", settings.serve.random_seed);
  add("--max-total-tokens", settings.layout.max_total_tokens);
  add("default temperature", model.sampling.temperature);
  add("default top_k", model.sampling.top_k);
  add("default top_p", model.sampling.top_p);
  add("default min_p", model.sampling.min_p);
  add("default repetition_penalty", model.sampling.repetition_penalty);
  add_unless("default presence_penalty", model.requests.presence_penalty, 0.0);
  add_unless("default frequency_penalty", model.requests.frequency_penalty, 0.0);
  add_unless("limit on new tokens", model.requests.max_new_tokens, INT32_MAX);
  add_unless("choice to truncate prompts", model.requests.auto_truncate, false);
  fields["list of end-of-sequence tokens"] = fmt::to_string(fmt::join(model.eos_tokens, " "));
}

MarkerFields parse_marker_fields(std::string_view text) {
  MarkerFields fields;
  for (const RequestLine& line : request_lines(text)) {
    const size_t colon = std::min(line.text.find(": "), line.text.size());
    fields.emplace(line.text.substr(0, colon),
                   line.text.substr(std::min(colon + 2, line.text.size())));
  }
  return fields;
}

}  // namespace

ResumeMarker::ResumeMarker(std::string_view input, std::span<const RequestLine> lines,
                           const Settings& settings, const PreparedCell& prepared,
                           const ServedModel& model)
    : format_1_digest_(hash_bytes(input) ^ hash_bytes(prepared.cell.model.config)) {
  fields_["input"] = digest_of_lines(lines);
  add_model_fields(fields_, settings, prepared);
  add_request_fields(fields_, settings, model);
  std::erase_if(fields_, [](const auto& field) { return field.second.empty(); });
}

std::string ResumeMarker::text() const {
  std::string text(kFormat2);
  for (const auto& [name, value] : fields_) text += fmt::format("{}: {}\n", name, value);
  return text;
}

std::optional<std::string> ResumeMarker::difference_from(std::string_view stored) const {
  if (stored.starts_with(kFormat1)) {
    if (stored != fmt::format("{}{:016x}\n", kFormat1, format_1_digest_))
      return "another input or model";
    log::warning("the marker is of format 1, so only the input and config.json can be checked");
    return std::nullopt;
  }
  if (!stored.starts_with(kFormat2)) return "a marker that this version cannot read";
  const MarkerFields earlier = parse_marker_fields(stored.substr(kFormat2.size()));
  const auto value_in = [](const MarkerFields& fields, const std::string& name) {
    const auto found = fields.find(name);
    return found == fields.end() ? std::string("none") : found->second;
  };
  std::string differences;
  MarkerFields either = earlier;
  either.insert(fields_.begin(), fields_.end());
  for (const auto& field : either) {
    const std::string then = value_in(earlier, field.first);
    const std::string now = value_in(fields_, field.first);
    if (then == now) continue;
    differences += fmt::format("{}another {} ({}, now {})", differences.empty() ? "" : " and ",
                               field.first, then, now);
  }
  return differences.empty() ? std::nullopt : std::optional(differences);
}

}  // namespace lockstep
