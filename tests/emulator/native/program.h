// A kernel whose statements have been decoded into instructions.
#pragma once

#include "arithmetic.h"
#include "copies.h"
#include "matrices.h"

namespace emulator {

class Program {
 public:
  struct Line {
    Instruction instruction;  // empty for a branch or a return
    const Statement* statement;
    bool returns;
  };

  Program(const std::string& ptx, const std::string& name)
      : kernel(std::move(Parser(ptx, name).kernel)) {
    std::vector<int> first_lines;
    for (const Statement& statement : kernel.statements) {
      first_lines.push_back(lines.size());
      const bool returns = statement.words[0] == "ret";
      if (returns || statement.words[0] == "bra") {
        lines.push_back({{}, &statement, returns});
        continue;
      }
      Decoding op(statement);
      for (Instruction& each : decode(op)) {
        if (!each.run || !op.is_understood()) fail("the emulator lacks " + statement.text);
        lines.push_back({std::move(each), &statement, false});
      }
    }
    for (const int statement : kernel.labels) labels.push_back(first_lines.at(statement));
  }

  const Kernel kernel;
  std::vector<Line> lines;
  std::vector<int> labels;  // the line of each

 private:
  static std::vector<Instruction> decode(Decoding& op) {
    static const std::map<std::string, Instruction (*)(Decoding&)> kDecoders = {
        {"ld", load},
        {"st", store},
        {"atom", atomic},
        {"red", atomic},
        {"cvta", convert_address},
        {"shfl", shuffle},
        {"vote", vote},
        {"redux", warp_maximum},
        {"elect", elect},
        {"mbarrier", memory_barrier},
        {"fence", fence},
        {"membar", fence},
        {"cp", copy},
        {"tensormap", replace_in_map},
        {"ldmatrix", move_matrices},
        {"stmatrix", move_matrices},
        {"mma", warp_product},
        {"wgmma", group_product}};
    static const std::set<std::string> kHints = {"griddepcontrol", "setmaxnreg", "prefetch",
                                                 "nanosleep"};
    if (op.name == "bar") return named_barrier(op);
    if (op.name == "trap")
      return {{[](Warp&, Mask lanes) { for_lanes(lanes, [](int) { fail("the kernel traps"); }); }}};
    if (kDecoders.count(op.name)) return {kDecoders.at(op.name)(op)};
    if (!kHints.count(op.name)) return {{arithmetic(op)}};
    while (!op.is_understood()) op.take_last();
    return {{do_nothing, op.name == "setmaxnreg" ? converged() : Condition{}}};
  }
};

}  // namespace emulator
