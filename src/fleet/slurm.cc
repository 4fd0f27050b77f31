#include "fleet/slurm.h"

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "config/option.h"

namespace lockstep {
namespace {

constexpr int kMostTasks = 1 << 20;

int number_in(const std::string& name, std::string_view text, int least = 0) {
  return static_cast<int>(
      Argument{.name = name, .words = {std::string(text)}}.integer(least, kMostTasks));
}

int variable(const char* name) {
  return number_in(name, environment(name));
}

// From a list such as "4(x2),2": two nodes of four tasks, then one of two.
std::vector<int> deal_tasks(int tasks) {
  const std::string name = "SLURM_STEP_TASKS_PER_NODE";
  const std::string text = environment(name.c_str());
  std::vector<int> node_of_task;
  int node = 0;
  for (const std::string_view item : split_words(text, ",")) {
    const size_t times = item.ends_with(')') ? item.find("(x") : std::string::npos;
    const int each = number_in(name, item.substr(0, times), 1);
    int nodes = times == std::string::npos
                    ? 1
                    : number_in(name, item.substr(times + 2, item.size() - times - 3), 1);
    for (; nodes > 0 && std::ssize(node_of_task) <= tasks; --nodes) {
      node_of_task.insert(node_of_task.end(), each, node++);
    }
  }
  if (std::ssize(node_of_task) != tasks) {
    fail_input("{} is '{}', which does not make the step's {} tasks", name, text, tasks);
  }
  return node_of_task;
}

}  // namespace

int SlurmStep::first_task_on(int node) const {
  return static_cast<int>(std::ranges::lower_bound(node_of_task, node) - node_of_task.begin());
}

std::optional<SlurmStep> SlurmStep::current() {
  if (environment("SLURM_STEP_NUM_TASKS").empty()) return {};
  const int tasks = variable("SLURM_STEP_NUM_TASKS");
  if (tasks < 2) return {};
  SlurmStep step{variable("SLURM_PROCID"), deal_tasks(tasks), environment("SLURMD_NODENAME")};
  const int node = variable("SLURM_NODEID");
  if (step.task >= tasks || step.node_of_task[step.task] != node) {
    fail_input(
        "task {} is on node {}, so the tasks do not fill one node after another: give srun "
        "--distribution=block",
        step.task, node);
  }
  return step;
}

}  // namespace lockstep
