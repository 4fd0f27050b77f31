#include "api/grammar/json/json_rules.h"

#include <algorithm>

#include "api/grammar/json/numbers.h"
#include "text/reply/markup.h"

namespace lockstep::grammar {

JsonRules::JsonRules(const SchemaDocument& document, JsonStyle style, RegexPool& pool,
                     NetworkBuilder& network, RegexRules& regexes, Budget& budget)
    : document_(document),
      style_(style),
      pool_(pool),
      network_(network),
      regexes_(regexes),
      budget_(budget),
      schema_(document, pool, budget),
      any_number_(any_number(pool)) {}

NodeId JsonRules::add_value(NodeId from) {
  const NodeId end = network_.call(from, rule_of({{&document_.root()}}));
  define_called_rules();
  return end;
}

NodeId JsonRules::add_object(NodeId from) {
  const NodeId end = add_values(from, {.objects = schema_.values({{&document_.root()}}).objects});
  define_called_rules();
  return end;
}

// The model sometimes writes a JSON object in their place, and only that can spell every key.
NodeId JsonRules::add_dsml_parameters(NodeId from) {
  const NodeId end = network_.text(add_object(from), "\n");
  const auto add_member = std::bind_front(&JsonRules::add_dsml_member, this);
  for (const ObjectShape& shape : schema_.values({{&document_.root()}}).objects) {
    const NodeId last = add_members(from, shape, add_member, /*commas=*/false);
    network_.link(last, end);
    network_.link(network_.text(last, "\n"), end);
  }
  define_called_rules();
  return end;
}

NodeId JsonRules::add_glm_arguments(NodeId from) {
  const NodeId end = network_.node();
  const auto add_member = std::bind_front(&JsonRules::add_glm_member, this);
  for (const ObjectShape& shape : schema_.values({{&document_.root()}}).objects) {
    network_.link(add_members(from, shape, add_member, /*commas=*/false), end);
  }
  define_called_rules();
  return end;
}

RuleId JsonRules::rule_of(const AllOf& schemas) {
  RuleId& rule = rules_[schemas];
  if (!rule.valid()) to_define_.emplace_back(schemas, rule = network_.rule());
  return rule;
}

void JsonRules::define_called_rules() {
  while (!to_define_.empty()) {
    const auto [schemas, rule] = std::move(to_define_.back());
    to_define_.pop_back();
    try {
      network_.link(add_values(network_.start_of(rule), schema_.values(schemas)), kRuleEnd);
    } catch (const OverBudget&) {
      if (schemas.empty()) throw;
      throw OverBudget(document_.describe_keywords(*schemas[0].json));
    }
  }
}

NodeId JsonRules::add_values(NodeId from, const JsonValueSet& values) {
  const NodeId end = network_.node();
  for (const auto& [word, text] : kJsonWords) {
    if ((values.words & word) != 0) network_.link(network_.text(from, text), end);
  }
  if (values.strings != kNoString) network_.link(add_string(from, values.strings), end);
  if (values.numbers != kNoString) {
    network_.link(regexes_.add(from, pool_.all_of({values.numbers, any_number_})), end);
  }
  if (!values.arrays.empty()) {
    const NodeId inside = add_mark(from, "[", style_.blank);
    for (const ArrayShape& shape : values.arrays) {
      network_.link(network_.text(add_items(inside, shape), "]"), end);
    }
  }
  if (!values.objects.empty()) {
    const NodeId inside = add_mark(from, "{", style_.blank);
    const auto add_member = std::bind_front(&JsonRules::add_json_member, this);
    for (const ObjectShape& shape : values.objects) {
      network_.link(network_.text(add_members(inside, shape, add_member, /*commas=*/true), "}"),
                    end);
    }
  }
  return end;
}

NodeId JsonRules::add_string(NodeId from, Regex strings) {
  strings = pool_.all_of({strings, style_.strings});
  return network_.text(regexes_.add(network_.text(from, "\""), strings, CharEncoding::kJsonString),
                       "\"");
}

NodeId JsonRules::add_mark(NodeId from, const char* mark, Regex space_after) {
  return regexes_.add(network_.text(from, mark), space_after);
}

NodeId JsonRules::add_json_member(NodeId from, const ObjectPlan::Member& member) {
  RuleId& rule = member_rules_[{member.keys, member.value}];
  if (!rule.valid()) {
    rule = network_.rule();
    NodeId at = regexes_.add(add_string(network_.start_of(rule), member.keys), style_.blank);
    at = network_.call(add_mark(at, ":", style_.gap), rule_of(member.value));
    network_.link(regexes_.add(at, style_.blank), kRuleEnd);
  }
  return network_.call(from, rule);
}

// A string stands bare between the tags, and any other value as JSON.
NodeId JsonRules::add_dsml_member(NodeId from, const ObjectPlan::Member& member) {
  const Regex in_attribute = parse_pattern(pool_, R"([^"=>]*)");
  NodeId at = network_.text(network_.text(from, reply::kDsmlParameterBegin), " name=\"");
  at = network_.text(regexes_.add(at, pool_.all_of({member.keys, in_attribute, style_.strings})),
                     "\" string=");

  JsonValueSet values = schema_.values(member.value);
  const Regex strings = pool_.all_of({std::exchange(values.strings, kNoString), style_.strings});
  const NodeId end = add_values(network_.text(at, "\"false\">"), values);
  network_.link(regexes_.add(network_.text(at, "\"true\">"), strings), end);
  return network_.text(network_.text(end, reply::kDsmlParameterEnd), "\n");
}

// As in DeepSeek's markup, but nothing says which it is. The reader trims the key.
NodeId JsonRules::add_glm_member(NodeId from, const ObjectPlan::Member& member) {
  const Regex trimmed = parse_pattern(pool_, R"((\S(.*\S)?)?)");
  NodeId at = regexes_.add(network_.text(from, reply::kGlmKeyBegin),
                           pool_.all_of({member.keys, trimmed, style_.strings}));
  at = network_.text(network_.text(at, reply::kGlmKeyEnd), reply::kGlmValueBegin);

  JsonValueSet values = schema_.values(member.value);
  const Regex bare = pool_.all_of({std::exchange(values.strings, kNoString), style_.strings});
  const NodeId end = add_values(at, values);
  network_.link(regexes_.add(at, bare), end);
  return network_.text(end, reply::kGlmValueEnd);
}

NodeId JsonRules::add_members(NodeId from, const ObjectShape& shape, const AddMember& add_member,
                              bool commas) {
  const NodeId end = network_.node();
  for (const ObjectPlan& plan : plan_objects(shape, schema_, document_, pool_, budget_)) {
    network_.link(network_.call(from, members_rule(plan, add_member, commas)), end);
  }
  return end;
}

// Before each listed member there is a node for each number of members written so far, up to the
// number from which more make no difference.
RuleId JsonRules::members_rule(const ObjectPlan& plan, const AddMember& add_member, bool commas) {
  const RuleId rule = network_.rule(plan.max_members);
  const size_t enough = std::max(plan.min_members, 1);
  const auto new_nodes = [&] {
    budget_.allocate(enough * sizeof(NodeId));
    std::vector<NodeId> nodes(enough + 1);
    std::ranges::generate(nodes, [&] { return network_.node(); });
    return nodes;
  };
  const auto link_by = [&](const ObjectPlan::Member& member, const std::vector<NodeId>& before,
                           const std::vector<NodeId>& after) {
    for (size_t written = 0; written <= enough; ++written) {
      NodeId at = network_.count(before[written]);
      if (commas && written > 0) at = add_mark(at, ",", style_.gap);
      network_.link(add_member(at, member), after[std::min(written + 1, enough)]);
    }
  };

  std::vector<NodeId> nodes = new_nodes();
  network_.link(network_.start_of(rule), nodes[0]);
  for (const ObjectPlan::Member& member : plan.listed) {
    const std::vector<NodeId> before = std::exchange(nodes, new_nodes());
    link_by(member, before, nodes);
    for (size_t i = 0; i <= enough && !member.required; ++i) network_.link(before[i], nodes[i]);
  }
  for (const ObjectPlan::Member& member : plan.others) link_by(member, nodes, nodes);
  for (size_t i = plan.min_members; i <= enough; ++i) network_.link(nodes[i], kRuleEnd);
  return rule;
}

}  // namespace lockstep::grammar
