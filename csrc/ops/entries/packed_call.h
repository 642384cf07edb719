// Reads the tables of Note [The packed step], and trusts none of their entries.
#pragma once

#include "ops/entries/call.h"

namespace torchops {

// Adds a slot for each row of the layout.
void add_packed_slots(Call& call, const Arguments& arguments, int rule);

// Each group's hyperparameters, as the arguments of the rule's own op would give them.
std::vector<StepInputs> packed_groups(Call& call, const Arguments& arguments,
                                      const StepInputs& controls);

}  // namespace torchops
