progress: auto # bar or lines. auto shows a bar on a terminal.
