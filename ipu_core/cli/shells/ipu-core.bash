_ipu_core() {
  local line=${COMP_LINE:0:COMP_POINT} found
  # Bash breaks words at =, and replaces only the last piece, $2.
  local word=${line##*[[:space:]]}
  local kept=${word%"$2"}
  COMPREPLY=()
  while IFS= read -r found; do
    COMPREPLY+=("${found#"$kept"}")
    [[ $found == *[=.] ]] && compopt -o nospace 2> /dev/null
  done < <("${1/#\~/$HOME}" completion bash --line="$line" 2> /dev/null)
  return 0
}
complete -o default -F _ipu_core ipu-core
