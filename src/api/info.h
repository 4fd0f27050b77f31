#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "api/field.h"
#include "api/front.h"

// The JSON of the routes that answer at once.
namespace lockstep {

std::string list_models(const Front& front);
// GET /v1/models/NAME; empty if the model has no such name.
std::optional<std::string> retrieve_model(std::string_view name, const Front& front);
std::string describe_model(const Front& front);
std::string describe_server(const Front& front);
std::string describe_cluster(const Front& front);
std::optional<std::string> describe_degradation(const Front& front);  // None if it is whole.
std::string describe_tokenizer(const Front& front);

std::string tokenize(const Field& body, const Front& front);
std::string detokenize(const Field& body, const Front& front);

}  // namespace lockstep
