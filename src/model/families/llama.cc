#include "model/families/families.h"
#include "model/layers.h"

namespace lockstep {

Architecture read_llama(const Config& config) {
  Architecture model = read_decoder(config);
  model.attention = read_gqa(config, model.facts, model.facts.hidden / model.facts.heads);
  return model;
}

}  // namespace lockstep
