#include "cli/help.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/list.h"
#include "cli/option_index.h"
#include "cli/options/tables.h"

namespace lockstep {
namespace {

constexpr std::string_view kStartedByServe = "lockstep serve starts these processes itself.\n";

constexpr auto kSimpleCommands = std::to_array<SimpleCommand>(
    {{"download", "MODEL [REVISION]",
      "Fetch a Hugging Face model ahead of time, and print its folder",
      "MODEL is an id, such as deepseek-ai/DeepSeek-V2-Lite, and REVISION a branch, tag or "
      "commit.\n"
      "HF_HOME, HF_HUB_CACHE, HF_TOKEN and HF_ENDPOINT work as in huggingface_hub.\n"},
     {"explain", "FILE", "Show a saved incident, for a person or a bug report",
      "FILE is an incident file, whose path a cell logs when it saves one.\n"},
     {"flags", "", "List the flags of every command and dialect, in Markdown", ""},
     {"help", "[COMMAND]", "Show a command's usage and flags, as COMMAND --help does", ""},
     {"complete", "-- WORD...", "List the completions of the last word of a command line",
      "The script for Bash runs it, with the words that follow lockstep.\n", false},
     {"rank", "", "Run one rank of a cell", kStartedByServe, false},
     {"keeper", "", "Hold a rank's weights across its restarts", kStartedByServe, false},
     {"receiver", "", "Receive a rank's weights from a trainer", kStartedByServe, false}});

std::string_view summary_of(Command command) {
  constexpr std::array kSummaries = {
      "Serve a model over HTTP; run it once on each node",
      "Continue one prompt, or answer a file of requests",
      "Measure decode and prefill speed beside the hardware's ceiling",
      "Check a launch command from config.json alone, with no weights or GPU",
      "Check this machine, or several and the links between them, with no model",
      "Put one endpoint in front of replicas, or of prefill and decode cells",
      "Show the state of a running cell or router"};
  return kSummaries.at(static_cast<size_t>(command));
}

std::string description_of(const Option& option) {
  if (option.status == FlagStatus::kHonoured) return std::string(option.help);
  return fmt::format("{}{}: {}", option.status == FlagStatus::kRefused ? "Refused" : "No effect",
                     option.keyed ? ", but for the keys that have rows" : "", option.help);
}

struct Row {
  std::string usage;
  std::string description;
};

// Neighbours that lockstep leaves unused for one reason share a row.
std::vector<Row> rows_of(const OptionGroup& group, std::string_view quote) {
  std::vector<Row> rows;
  for (const Option& option : group.options) {
    std::vector<std::string> names;
    for (const std::string_view name : option.all_names()) {
      names.push_back(fmt::format("{0}{1}{0}", quote, name));
    }
    Row row{join(names, ", "), description_of(option)};
    const bool unused = option.status != FlagStatus::kHonoured;
    if (unused && !rows.empty() && rows.back().description == row.description) {
      rows.back().usage += ", " + row.usage;
      continue;
    }
    if (!option.is_switch() && (!unused || option.keyed))
      row.usage += fmt::format(" {}", option.value);
    rows.push_back(std::move(row));
  }
  return rows;
}

std::string markdown_of(std::string_view heading, const options::Groups& groups) {
  std::string text = fmt::format("\n## {}\n", heading);
  for (const OptionGroup& group : groups) {
    text +=
        fmt::format("\n| {}{} | Meaning |\n|---|---|\n", group.title, group.cell_wide ? " †" : "");
    for (const Row& row : rows_of(group, "`")) {
      text += fmt::format("| {} | {} |\n", row.usage, row.description);
    }
  }
  return text;
}

bool is_unused(const OptionGroup& group) {
  return std::ranges::count(group.options, FlagStatus::kHonoured, &Option::status) == 0;
}

}  // namespace

std::span<const SimpleCommand> simple_commands() {
  return kSimpleCommands;
}

const SimpleCommand* find_simple_command(std::string_view name) {
  for (const SimpleCommand& command : kSimpleCommands) {
    if (command.name == name) return &command;
  }
  return nullptr;
}

std::string usage_of(const SimpleCommand& command) {
  return fmt::format("lockstep {}{}{}", command.name, command.operands.empty() ? "" : " ",
                     command.operands);
}

std::string overview() {
  std::string text =
      "lockstep serves DeepSeek-family mixture-of-experts models on one machine or many.\n\n"
      "Usage: lockstep COMMAND --model-path MODEL [FLAGS]\n\n";
  for (const Command command : kCommands) {
    text += fmt::format("  {:<10}{}\n", name_of(command), summary_of(command));
  }
  for (const SimpleCommand& command : kSimpleCommands) {
    if (command.listed) text += fmt::format("  {:<10}{}\n", command.name, command.summary);
  }
  return text;
}

std::string help_for(const SimpleCommand& command) {
  return fmt::format("Usage: {}\n\n{}.\n{}", usage_of(command), command.summary, command.details);
}

std::string help_for(Command command, Dialect dialect) {
  constexpr size_t kColumn = 34;
  const char* subject = describes_a_cell(command) ? "--model-path MODEL"
                        : command == Command::kStatus
                            ? "[URL]"
                            : "(--worker URL... | --prefill URL... --decode URL...)";
  std::string text = fmt::format("Usage: lockstep {} {} [FLAGS]\n\n{}.\n", name_of(command),
                                 subject, summary_of(command));
  const OptionIndex index(command, dialect);
  for (const OptionGroup* group : index.groups()) {
    if (is_unused(*group)) {
      text += fmt::format("\n{}: lockstep flags lists these {}.\n", group->title,
                          group->options.size());
      continue;
    }
    text += fmt::format("\n{}:\n", group->title);
    for (const Row& row : rows_of(*group, "")) {
      const std::string usage = "  " + row.usage;
      const bool fits = usage.size() + 2 <= kColumn;
      text += fmt::format("{}{:<{}}{}\n", fits ? "" : usage + "\n", fits ? usage : "", kColumn,
                          row.description);
    }
  }
  return text;
}

std::string flag_reference() {
  std::string text =
      "# Flags\n\n"
      "`lockstep flags` prints this page from the option tables.\n\n"
      "[Launching](launching.md#how-flags-are-read) has the rules for abbreviations, sizes, JSON\n"
      "keys and config files.\n\n"
      "† marks settings of the whole cell. Node 0 decides them; another node may leave them out,\n"
      "but if it gives a different value, the cell refuses to start.\n";
  text += markdown_of("In every dialect", options::common());
  for (const Command command : kCommands) {
    const options::Groups& groups = options::of_command(command);
    if (!groups.empty())
      text += markdown_of(fmt::format("`lockstep {}`", name_of(command)), groups);
  }
  text += markdown_of("SGLang's flags (the default)", options::sglang());
  text += markdown_of("vLLM's flags (`--dialect vllm`)", options::vllm());
  text += markdown_of("TensorRT-LLM's flags (`--dialect trtllm`)", options::trtllm());
  return text + markdown_of("Environment variables", options::variables());
}

}  // namespace lockstep
