#ifndef FERRY_TOOLS_FERRYCTL_COMMAND_H_
#define FERRY_TOOLS_FERRYCTL_COMMAND_H_

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace ferry::ferryctl {

// Given as --name=VALUE or --name VALUE; as --name if `value` is empty.
struct Flag {
  absl::string_view name;
  absl::string_view value;  // What the help calls it: "FILE", "START:COUNT".
  absl::string_view help;
};

// A command line that has been checked against its Command.
struct Arguments {
  // Nothing if the flag was not given. A flag without a value gives "".
  std::optional<std::string> flag(absl::string_view name) const;

  std::vector<std::string> operands;
  std::map<std::string, std::string> flags;
};

// One subcommand of ferryctl.
struct Command {
  absl::string_view name;
  absl::string_view summary;   // One line, for the list of commands.
  absl::string_view operands;  // For the usage line: "FILE...".
  absl::string_view details;   // For --help; wrapped at 80 columns.
  std::vector<Flag> flags;
  size_t min_operands = 1;
  size_t max_operands = 1;
  // Appends to `out` what goes to standard output, which is printed on failure
  // too. Relative paths are relative to the working directory.
  absl::Status (*run)(const Arguments& arguments, std::string& out) = nullptr;
};

// Marks an error as a mistake in the command line, such as a flag's value.
absl::Status BadUsage(absl::Status status);
absl::Status BadUsage(absl::string_view message);

struct Outcome {
  int exit_code = 0;  // 1: the command failed. 2: the command line is wrong.
  std::string out;
  std::string error;
};

// Runs the command that `words` (the command line, less the program) name.
Outcome Dispatch(absl::Span<const Command> commands,
                 absl::Span<const std::string> words);

}  // namespace ferry::ferryctl

#endif  // FERRY_TOOLS_FERRYCTL_COMMAND_H_
