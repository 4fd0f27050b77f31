target_sources(lockstep_api PRIVATE
  budget.cc compiled.cc compiler.cc format.cc format_rules.cc gbnf.cc lark.cc network.cc parser.cc
  reader.cc regex_rules.cc token_masks.cc tool_calls.cc vocabulary.cc
  json/array_rules.cc json/container_keywords.cc json/document.cc json/formats.cc json/json_rules.cc
  json/numbers.cc json/object_plan.cc json/schema.cc json/value_keywords.cc json/value_set.cc
  regex/char_classes.cc regex/char_set.cc regex/cursor.cc regex/derivatives.cc regex/pattern.cc
  regex/regex.cc)
