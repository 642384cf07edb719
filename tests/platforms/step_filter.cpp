// One step of the CPU kernels as a filter, for architectures that have no torch here.
//
//   step_filter INSTRUCTION_SET RULE COUNT HAS_MASTER STOCHASTIC DTYPE_OF_EACH_ROLE... INPUT...
//
// Reads the arrays of the roles that are present from stdin, then the scales of any codes, and
// writes them back to stdout.
#include <cstdio>
#include <string>
#include <vector>

#include "ops/cpu/cpu_backend.h"
#include "ops/cpu/kernels.h"

using namespace torchops;

struct OneThread final : cpu::Threads {
  int count() const override { return 1; }
  void run(int, const std::function<void()>& work) override { work(); }
};

int main(int, char** words) {
  cpu::use_instruction_set(words[1]);
  Slot slot{.numel = std::stoll(words[3])};
  slot.key = Key::kValue;
  slot.format.codecs.weight = static_cast<Codec>(std::stoi(words[4]));
  slot.format.codecs.stochastic = static_cast<Stochastic>(std::stoi(words[5]));
  StepInputs inputs{.rule = rule_named(words[2])};
  std::vector<char> arrays[kRoleCount + kMaxStates];
  for (int role = 0; role < kRoleCount; ++role) {
    slot.format.dtypes[role] = static_cast<DType>(std::stoi(words[6 + role]));
    std::vector<char>& array = arrays[role];
    array.resize(slot.numel * size_of(slot.format.dtypes[role]));
    slot.data[role] = array.data();
  }
  for (int state = 0; state < kMaxStates; ++state) {
    if (size_of(slot.format.dtypes[kState0 + state]) != 1) continue;
    slot.format.codecs.states[state] = declaration(inputs.rule).states[state].in_8_bits;
    arrays[kRoleCount + state].resize(code_blocks(slot.numel));
    slot.scales[state] = reinterpret_cast<uint8_t*>(arrays[kRoleCount + state].data());
  }
  for (std::vector<char>& array : arrays) {
    if (std::fread(array.data(), 1, array.size(), stdin) != array.size()) return 1;
  }

  for (int i = 0; i < declaration(inputs.rule).input_count(); ++i) {
    inputs.inputs[i] = {std::stod(words[6 + kRoleCount + i])};
  }
  OneThread threads;
  cpu::CpuBackend backend(threads);
  const Workload workload{{slot}};
  float report;
  backend.step(workload, {&inputs, 1}, Passes::kWhole, {}, {&report, DType::kFloat32});
  for (const std::vector<char>& array : arrays) std::fwrite(array.data(), 1, array.size(), stdout);
}
