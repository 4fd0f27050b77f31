# shellcheck shell=bash
# Completion for lockstep. The program answers from its option tables; file names are the fallback.
_lockstep() {
  mapfile -t COMPREPLY < <("$1" complete -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _lockstep lockstep
