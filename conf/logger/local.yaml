progress: auto # bar, lines (every 10 s) or calls (a line for each). auto shows a bar on a terminal.
