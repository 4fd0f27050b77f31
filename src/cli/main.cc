#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>
#include <vector>

#include "bench/bench.h"
#include "bench/rehearse.h"
#include "cli/completion.h"
#include "cli/help.h"
#include "cli/option_index.h"
#include "cli/parser.h"
#include "cli/status.h"
#include "cluster/incident_file.h"
#include "config/flag_outcomes.h"
#include "doctor/doctor.h"
#include "fleet/fleet.h"
#include "fleet/slurm.h"
#include "generate/generate.h"
#include "launch/launch.h"
#include "launch/route.h"
#include "launch/serve.h"
#include "launch/version.h"
#include "loadgen/load.h"
#include "model/hub.h"
#include "planner/plan.h"
#include "worker/keeper_process.h"
#include "worker/rank_process.h"
#include "worker/receiver_process.h"

namespace lockstep {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

int print(const std::string& text) {
  write_all(STDOUT_FILENO, text, "standard output");
  return 0;
}

Command command_named(const std::string& word) {
  std::vector<std::string_view> names;
  for (const Command command : kCommands) {
    if (word == name_of(command)) return command;
    names.push_back(name_of(command));
  }
  for (const SimpleCommand& command : simple_commands()) {
    if (command.listed) names.push_back(command.name);
  }
  const std::string_view guess = word.starts_with("--") ? "serve" : nearest(word, names);
  if (guess.empty()) fail_input("unknown command '{}': lockstep --help lists the commands", word);
  fail_input("unknown command '{}': did you mean lockstep {}?", word, guess);
}

bool is_help(const std::string& word) {
  return word == "--help" || word == "-h";
}

// Of the command that `words` begin with, if any.
int help(std::span<const std::string> words) {
  if (words.empty() || is_help(words[0]) || words[0] == "--version") return print(overview());
  if (const SimpleCommand* simple = find_simple_command(words[0])) return print(help_for(*simple));
  return print(help_for(command_named(words[0]), dialect_of(words)));
}

[[noreturn]] void refuse_usage(std::string_view command) {
  fail_input("usage: {}", usage_of(*find_simple_command(command)));
}

int download(std::span<const std::string> words) {
  const auto is_flag = [](const std::string& word) { return word.starts_with('-'); };
  if (words.empty() || words.size() > 2 || std::ranges::any_of(words, is_flag)) {
    refuse_usage("download");
  }
  return print(resolve_model(words[0], words.size() == 2 ? words[1] : "") + "\n");
}

int explain(std::span<const std::string> words) {
  if (words.size() != 1 || words[0].starts_with('-')) refuse_usage("explain");
  return print(explain_incident(read_file(words[0]), words[0]));
}

int complete(std::span<const std::string> words) {
  if (words.size() == 1 && is_help(words[0]))
    return print(help_for(*find_simple_command("complete")));
  if (words.size() > 1 && words[0] == "--") words = words.subspan(1);
  std::string lines;
  for (const std::string& word : completions(words)) lines += word + "\n";
  return print(lines);
}

Problems flag_problems(std::span<const Invocation> invocations) {
  Problems problems;
  for (const Invocation& invocation : invocations) invocation.add_problems(problems);
  return problems;
}

bool has_errors(std::span<const Invocation> invocations) {
  return std::ranges::any_of(invocations,
                             [](const Invocation& one) { return !one.errors.empty(); });
}

// The report comes even after a bad flag, so that it can name the layout's problems too.
int plan_or_fail(std::span<const Invocation> invocations) {
  Problems problems = flag_problems(invocations);
  int exit_status = kFailed;
  const bool planned = problems.check([&] { exit_status = plan(invocations); });
  if (!planned || has_errors(invocations)) problems.throw_if_any();
  return exit_status;
}

// Throws if any is refused. What several cells share is told once.
void report_flags(std::span<const Invocation> invocations) {
  flag_problems(invocations).throw_if_any();
  // The tasks of one srun share a log.
  const auto step = invocations.front().role.empty() ? std::nullopt : SlurmStep::current();
  if (step && step->task > 0) return;
  std::set<std::string> told;
  for (const Invocation& invocation : invocations) {
    for (const Argument& argument : invocation.arguments) {
      if (argument.status == FlagStatus::kHonoured) continue;
      const std::string line = describe_status(argument);
      if (told.insert(line).second) log::write(log::Level::kInfo, line);
    }
  }
}

int run(Command command, std::span<const std::string> words) {
  std::vector<std::string> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
  const std::vector<Invocation> invocations = parse_invocations(command, words, environment);
  const Invocation& invocation = invocations.front();
  log::configure(invocation.settings.node.log_level, "");
  const ModelSettings& model = invocation.settings.model;
  for (const auto& [name, value] : model.hub_variables) setenv(name.c_str(), value.c_str(), 1);
  if (command == Command::kPlan && !model.path.empty()) return plan_or_fail(invocations);
  if (has_errors(invocations)) flag_problems(invocations).throw_if_any();
  if (command == Command::kDoctor) return doctor(invocation);
  if (command == Command::kStatus) return status(invocation.settings);
  if (command == Command::kRoute) {
    report_flags(invocations);
    return route(invocation.settings);
  }
  if (!invocation.settings.bench.load.url.empty()) return bench_url(invocation.settings);
  if (model.path.empty()) {
    fail_input("no model is named: give --model-path a checkpoint folder or a Hugging Face id");
  }
  if (invocation.settings.bench.rehearsed_rank) {
    report_flags(invocations);
    return rehearse(invocations);
  }
  if (!invocation.role.empty() && command != Command::kServe) {
    fail_input("context_servers and generation_servers are for lockstep serve and lockstep plan");
  }
  report_flags(invocations);
  if (is_fleet(invocations)) return serve_fleet(invocations);
  if (follow_if_not_leader(invocation)) return 0;
  if (command == Command::kServe) return serve(invocation);
  return command == Command::kGenerate ? generate(invocation) : bench(invocation);
}

int dispatch(std::span<const std::string> words) {
  if (words.empty()) {
    std::fputs(overview().c_str(), stderr);
    return kBadInput;
  }
  if (words[0] == "help" && std::ranges::none_of(words, is_help)) return help(words.subspan(1));
  if (words[0] == "--version") return print(version_report());
  if (words[0] == "complete") return complete(words.subspan(1));
  if (std::ranges::any_of(words, is_help)) return help(words);
  if (words[0] == "flags") return print(flag_reference());
  if (words[0] == "download") return download(words.subspan(1));
  if (words[0] == "explain") return explain(words.subspan(1));
  if (words[0] == "rank") return run_rank_process();
  if (words[0] == "keeper") return run_keeper_process();
  if (words[0] == "receiver") return run_receiver_process();
  return run(command_named(words[0]), words.subspan(1));
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  using namespace lockstep;
  std::signal(SIGPIPE, SIG_IGN);
  log::configure(log::Level::kInfo, "");
  try {
    return dispatch(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const Error& error) {
    log::write(log::Level::kError, error.what());
    return error.kind() == ErrorKind::kInput ? kBadInput : kFailed;
  } catch (const std::exception& error) {
    log::write(log::Level::kError, error.what());
    return kFailed;
  }
}
