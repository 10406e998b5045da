function __ipu_core_ask
    set -l line (commandline --current-process --cut-at-cursor | string join ' ')
    set -g __ipu_core_found (ipu-core completion fish --line="$line" 2> /dev/null)
    set -q __ipu_core_found[1]
end
complete --command ipu-core --condition __ipu_core_ask --no-files --arguments '$__ipu_core_found'
