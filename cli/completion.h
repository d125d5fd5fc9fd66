// stayline completion. The scripts are made from the definitions that parse the command line.

#ifndef STAYLINE_CLI_COMPLETION_H_
#define STAYLINE_CLI_COMPLETION_H_

#include <string>
#include <vector>

namespace stayline::cli {

// A subcommand, or with no name the program itself.
struct CommandSpec {
  struct Flag {
    std::vector<std::string> names;  // With their dashes. Only the first is offered.
    std::string help;
    bool takes_value = false;
    bool takes_path = false;
  };

  std::string name;
  std::string help;
  std::vector<Flag> flags;
  std::vector<std::string> words;  // What its argument may be, if that is one of a few.
  bool takes_paths = false;
  bool takes_command = false;
};

// `commands` begins with the program itself. `shell` is bash, zsh or fish.
std::string CompletionScript(const std::string& shell, const std::vector<CommandSpec>& commands);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_COMPLETION_H_
