#include "cli/completion.h"

#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "cli/wording.h"

namespace stayline::cli {
namespace {

using Commands = std::span<const CommandSpec>;

constexpr absl::string_view kBashScript = R"sh(_stayline() {
  local word=$${COMP_WORDS[COMP_CWORD]} previous=$${COMP_WORDS[COMP_CWORD-1]}
  local flags= words= with_path= with_value= paths= command= i
  case $${COMP_WORDS[*]:1:COMP_CWORD > 1} in
$0  esac
  COMPREPLY=()
  for ((i = 2; i < COMP_CWORD; i++)); do
    [[ $$command && $${COMP_WORDS[i]} == -- ]] || continue
    if ((i + 1 == COMP_CWORD)); then mapfile -t COMPREPLY < <(compgen -c -- "$$word"); fi
    return
  done
  # With no reply, bash completes the names of files.
  if [[ " $$with_path " == *" $$previous "* || $$previous == = ]]; then return; fi
  if [[ " $$with_value " == *" $$previous "* ]]; then
    compopt +o default 2>/dev/null
  elif [[ $$word == -* ]]; then
    mapfile -t COMPREPLY < <(compgen -W "$$flags" -- "$$word")
  elif [[ ! $$paths$$command ]]; then
    compopt +o default 2>/dev/null
    mapfile -t COMPREPLY < <(compgen -W "$$words" -- "$$word")
  fi
}
complete -o default -F _stayline stayline
)sh";

constexpr absl::string_view kZshScript = R"sh(#compdef stayline
_stayline() {
  if ((CURRENT == 2)); then
    local -a commands=($0)
    _describe command commands
    return
  fi
  shift words
  ((CURRENT--))
  case $$words[1] in
$1  esac
}
if [[ $$funcstack[1] == _stayline ]]; then _stayline "$$@"; else compdef _stayline stayline; fi
)sh";

std::string BashCase(const CommandSpec& command, const std::vector<std::string>& words) {
  std::vector<std::string> flags;
  std::vector<std::string> with_path;
  std::vector<std::string> with_value;
  for (const CommandSpec::Flag& flag : command.flags) {
    flags.push_back(flag.names[0]);
    std::vector<std::string>& kind = flag.takes_path ? with_path : with_value;
    if (flag.takes_value) kind.insert(kind.end(), flag.names.begin(), flag.names.end());
  }
  const auto list = [](const auto& items) { return ShellWord(absl::StrJoin(items, " ")); };
  return absl::StrCat("    ", ShellWord(command.name), ") flags=", list(flags),
                      " words=", list(words), " with_path=", list(with_path),
                      " with_value=", list(with_value), command.takes_paths ? " paths=1" : "",
                      command.takes_command ? " command=1" : "", " ;;\n");
}

std::string ForBash(const CommandSpec& program, Commands commands) {
  std::vector<std::string> names;
  std::string cases;
  for (const CommandSpec& command : commands) {
    names.push_back(command.name);
    cases += BashCase(command, command.words);
  }
  return absl::Substitute(kBashScript, cases + BashCase(program, names));
}

std::string ZshCase(const CommandSpec& command) {
  std::vector<std::string> specs;
  for (const CommandSpec::Flag& flag : command.flags) {
    const std::string help = absl::StrReplaceAll(flag.help, {{"[", "\\["}, {"]", "\\]"}});
    const char* const value = flag.takes_path ? ":path:_files" : ":value: ";
    for (const std::string& name : flag.names) {
      // "!" has a spelling understood, and not offered.
      specs.push_back(absl::StrCat(name == flag.names[0] ? "" : "!", name,
                                   flag.takes_value ? "=[" : "[", help, "]",
                                   flag.takes_value ? value : ""));
    }
  }
  if (!command.words.empty()) specs.push_back("1:word:(" + absl::StrJoin(command.words, " ") + ")");
  if (command.takes_paths) specs.emplace_back("*:path:_files");
  if (command.takes_command) specs.emplace_back("*:::command:_normal");
  std::string text = absl::StrCat("    ", command.name, ") _arguments -S");
  for (const std::string& spec : specs) absl::StrAppend(&text, " \\\n      ", ShellWord(spec));
  return text + " ;;\n";
}

std::string ForZsh(Commands commands) {
  std::string names;
  std::string cases;
  for (const CommandSpec& command : commands) {
    absl::StrAppend(&names, "\n      ", ShellWord(command.name + ":" + command.help));
    cases += ZshCase(command);
  }
  return absl::Substitute(kZshScript, names, cases);
}

std::string FishLines(const CommandSpec& command) {
  const std::string start =
      absl::StrCat("complete -c stayline -n ",
                   command.name.empty() ? "__fish_use_subcommand"
                                        : ShellWord("__fish_seen_subcommand_from " + command.name));
  std::string text;
  for (const CommandSpec::Flag& flag : command.flags) {
    const char* const value = flag.takes_path ? " -r -F" : " -x";
    absl::StrAppend(&text, start, " -l ", flag.names[0].substr(2), flag.takes_value ? value : "",
                    " -d ", ShellWord(flag.help), "\n");
  }
  if (!command.words.empty()) {
    absl::StrAppend(&text, start, " -a ", ShellWord(absl::StrJoin(command.words, " ")), "\n");
  }
  if (command.takes_paths || command.takes_command) absl::StrAppend(&text, start, " -F\n");
  return text;
}

std::string ForFish(const CommandSpec& program, Commands commands) {
  std::string text = "complete -c stayline -f\n" + FishLines(program);
  for (const CommandSpec& command : commands) {
    absl::StrAppend(&text, "complete -c stayline -n __fish_use_subcommand -a ", command.name,
                    " -d ", ShellWord(command.help), "\n", FishLines(command));
  }
  return text;
}

}  // namespace

std::string CompletionScript(const std::string& shell, const std::vector<CommandSpec>& commands) {
  const Commands subcommands = std::span(commands).subspan(1);
  if (shell == "bash") return ForBash(commands[0], subcommands);
  return shell == "zsh" ? ForZsh(subcommands) : ForFish(commands[0], subcommands);
}

}  // namespace stayline::cli
