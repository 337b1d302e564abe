#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "ferry/tools/ferryctl/check.h"
#include "ferry/tools/ferryctl/command.h"
#include "ferry/tools/ferryctl/inspect.h"
#include "ferry/tools/ferryctl/plan.h"
#include "ferry/tools/ferryctl/report.h"

int main(int argc, char** argv) {
  namespace ferryctl = ferry::ferryctl;
  // Under `bazel run`, relative paths mean the folder that the user is in.
  const char* folder = std::getenv("BUILD_WORKING_DIRECTORY");
  if (folder != nullptr && chdir(folder) != 0) {
    std::perror(folder);
    return 1;
  }
  const std::vector<ferryctl::Command> commands = {
      ferryctl::CheckCommand(),
      ferryctl::InspectCommand(),
      ferryctl::PlanCommand(),
      ferryctl::ReportCommand(),
  };
  const ferryctl::Outcome outcome = ferryctl::Dispatch(
      commands, std::vector<std::string>(argv + 1, argv + argc));
  std::fwrite(outcome.out.data(), 1, outcome.out.size(), stdout);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    std::perror("ferryctl: cannot write the output");
    return 1;
  }
  std::fputs(outcome.error.c_str(), stderr);
  return outcome.exit_code;
}
