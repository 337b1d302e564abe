#include "ferry/tools/ferryctl/command.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"
#include "ferry/runtime/io/spelling.h"

namespace ferry::ferryctl {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;
constexpr absl::string_view kBadUsageMark = "ferryctl/bad_usage";

bool AsksForHelp(absl::string_view word) {
  return word == "--help" || word == "-h" || word == "-help";
}

// `term` in a column of its own, and `text` wrapped beside it.
std::string HelpEntry(absl::string_view term, size_t term_width,
                      absl::string_view text) {
  constexpr size_t kColumns = 80;
  const size_t indent = term_width + 3;
  std::string entry;
  std::string line = absl::StrFormat("  %-*s ", term_width, term);
  for (const absl::string_view word : absl::StrSplit(text, ' ')) {
    if (line.size() > indent && line.size() + 1 + word.size() > kColumns) {
      absl::StrAppend(&entry, line, "\n");
      line.assign(indent, ' ');
    }
    absl::StrAppend(&line, " ", word);
  }
  return absl::StrCat(entry, line, "\n");
}

std::string Overview(absl::Span<const Command> commands) {
  std::string help =
      "Checks, plans and explains Ferry's runs. No command needs a GPU.\n\n"
      "Usage: ferryctl COMMAND [ARGUMENT...]\n\nCommands:\n";
  for (const Command& command : commands) {
    help += HelpEntry(command.name, 8, command.summary);
  }
  return help + "\n`ferryctl COMMAND --help` describes a command.\n";
}

std::string Spelling(const Flag& flag) {
  return absl::StrCat("--", flag.name, flag.value.empty() ? "" : "=",
                      flag.value);
}

std::string Usage(const Command& command) {
  return absl::StrCat("Usage: ferryctl ", command.name, " ", command.operands,
                      command.flags.empty() ? "" : " [FLAG...]", "\n");
}

std::string Help(const Command& command) {
  std::string help = absl::StrCat(command.summary, "\n\n", Usage(command));
  if (!command.details.empty()) {
    absl::StrAppend(&help, "\n", absl::StripSuffix(command.details, "\n"),
                    "\n");
  }
  size_t width = 0;
  for (const Flag& flag : command.flags) {
    width = std::max(width, Spelling(flag).size());
  }
  if (!command.flags.empty()) help += "\nFlags:\n";
  for (const Flag& flag : command.flags) {
    help += HelpEntry(Spelling(flag), width, flag.help);
  }
  return help;
}

absl::StatusOr<const Flag*> FindFlag(const Command& command,
                                     absl::string_view spelling) {
  std::vector<std::string> names;
  for (const Flag& flag : command.flags) {
    names.push_back(absl::StrCat("--", flag.name));
    if (names.back() == spelling) return &flag;
  }
  names.emplace_back("--help");
  return absl::InvalidArgumentError(
      absl::StrCat("unknown flag ", internal::Quote(spelling), "; ",
                   internal::SuggestName(spelling, names)));
}

absl::StatusOr<Arguments> Parse(const Command& command,
                                absl::Span<const std::string> words) {
  Arguments arguments;
  bool flags_ended = false;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (flags_ended || word == "-" || !absl::StartsWith(word, "-")) {
      arguments.operands.push_back(word);
      continue;
    }
    if (word == "--") {
      flags_ended = true;
      continue;
    }
    const size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    const absl::StatusOr<const Flag*> found = FindFlag(command, name);
    if (!found.ok()) return found.status();
    const Flag& flag = **found;
    std::string value;
    if (equals != std::string::npos) {
      value = word.substr(equals + 1);
    } else if (!flag.value.empty() && i + 1 < words.size() &&
               !absl::StartsWith(words[i + 1], "--")) {
      value = words[++i];
    }
    if (flag.value.empty() ? equals != std::string::npos : value.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat(name, flag.value.empty() ? " takes no" : " needs a",
                       " value; write ", Spelling(flag)));
    }
    if (!arguments.flags.emplace(flag.name, value).second) {
      return absl::InvalidArgumentError(absl::StrCat(name, " is given twice"));
    }
  }
  if (arguments.operands.size() < command.min_operands) {
    return absl::InvalidArgumentError(
        absl::StrCat("missing ", command.operands));
  }
  if (arguments.operands.size() > command.max_operands) {
    return absl::InvalidArgumentError(absl::StrCat(
        "unexpected argument ",
        internal::Quote(arguments.operands[command.max_operands])));
  }
  return arguments;
}

Outcome Run(const Command& command, absl::Span<const std::string> words) {
  if (std::any_of(words.begin(), std::find(words.begin(), words.end(), "--"),
                  AsksForHelp)) {
    return {.out = Help(command)};
  }
  const std::string prefix = absl::StrCat("ferryctl ", command.name, ": ");
  const absl::StatusOr<Arguments> arguments = Parse(command, words);
  if (!arguments.ok()) {
    return {.exit_code = kBadUsage,
            .error = absl::StrCat(prefix, arguments.status().message(), "\n",
                                  Usage(command))};
  }
  Outcome outcome;
  const absl::Status status = command.run(*arguments, outcome.out);
  if (!status.ok()) {
    outcome.exit_code = status.GetPayload(kBadUsageMark) ? kBadUsage : kFailed;
    outcome.error = absl::StrCat(prefix, status.message(), "\n");
  }
  return outcome;
}

}  // namespace

std::optional<std::string> Arguments::flag(absl::string_view name) const {
  const auto found = flags.find(std::string(name));
  if (found == flags.end()) return std::nullopt;
  return found->second;
}

absl::Status BadUsage(absl::Status status) {
  status.SetPayload(kBadUsageMark, absl::Cord());  // An OK status takes none.
  return status;
}

absl::Status BadUsage(absl::string_view message) {
  return BadUsage(absl::InvalidArgumentError(message));
}

Outcome Dispatch(absl::Span<const Command> commands,
                 absl::Span<const std::string> words) {
  if (words.empty()) {
    return {.exit_code = kBadUsage, .error = Overview(commands)};
  }
  const bool help = words[0] == "help" || AsksForHelp(words[0]);
  if (help) words.remove_prefix(1);
  if (words.empty()) return {.out = Overview(commands)};
  std::vector<std::string> names;
  for (const Command& command : commands) {
    if (command.name == words[0]) {
      return help ? Outcome{.out = Help(command)}
                  : Run(command, words.subspan(1));
    }
    names.emplace_back(command.name);
  }
  return {.exit_code = kBadUsage,
          .error = absl::StrCat("ferryctl: unknown command ",
                                internal::Quote(words[0]), "; ",
                                internal::SuggestName(words[0], names), "\n")};
}

}  // namespace ferry::ferryctl
