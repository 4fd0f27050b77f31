#pragma once

#include <functional>
#include <string>

#include "api/served_model.h"
#include "cluster/leader.h"
#include "config/invocation.h"

namespace lockstep {

struct TextOptions;

// What node 0 needs to lead a cell. Getting it has checked the flags and the checkpoint.
struct PreparedCell {
  CellSpec cell;
  Membership membership;
  CacheBudget budget;
  ModelFacts facts;
  std::string text_folder;  // Holds the tokenizer.
};

// CUDA if this build has it and this machine shows a GPU. It makes no CUDA call.
Device default_device();

// On any node but node 0, follows the leader until the cell stops and returns true. `on_ready`,
// if given, is called when the cell is first ready.
bool follow_if_not_leader(const Invocation& invocation, std::function<void()> on_ready = {});

// Finds or downloads the model, checks it, and resolves the layout.
PreparedCell prepare_cell(const Invocation& invocation);

TextOptions text_options(const ModelSettings& flags);
// The tokenizer, template and defaults that a front needs.
ServedModel load_served_model(const Settings& settings, const PreparedCell& prepared);

// Runs the cell on this thread and `client` on another, and stops the cell when `client` returns.
// Throws the cell's failure, or else the client's.
void run_with_client(Leader& leader, const std::function<void()>& client);

// Blocks until the cell has started. False if it has failed or been stopped instead.
bool wait_until_ready(const Engine& engine);

// If a log collector stops reading, lines are lost; otherwise the verdicts would stop too.
void never_wait_for_log();

}  // namespace lockstep
