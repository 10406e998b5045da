_ipu_core() {
  local -a found
  found=(${(f)"$(${~words[1]} completion zsh --line="${words[1,CURRENT-1]} $PREFIX" 2> /dev/null)"})
  if (( $#found )); then
    compadd -Q -S '' -- ${(M)found:#*[=.]}
    compadd -Q -- ${found:#*[=.]}
    return 0
  fi
  compset -P '*='
  _files
}
compdef _ipu_core ipu-core
