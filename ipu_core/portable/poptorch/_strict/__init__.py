"""What Graphcore's PopTorch refuses and the emulation could run. Strict mode refuses it too."""
