# Builds the custom ops. The rounding kernels need no step here: ipu_core.numerics builds them on first use.
#
#   build/custom_ops.so   the host ops, for emulation
#   build/popart_ops.so   the same ops for real IPUs, only where the compiler finds PopART's headers
#                         (source the Poplar SDK's `enable` script first)

BUILD ?= build
CXXFLAGS ?= -O3 -fno-trapping-math -Wall -Wextra

HOST_SOURCES := leaky_relu.cpp
POPART_SOURCES := leaky_relu_popart.cpp
POPART_FLAGS := -std=c++14 -DONNX_NAMESPACE=onnx
HAS_POPART := $(shell $(CXX) $(POPART_FLAGS) $(CPPFLAGS) -E -x c++ -include popart/opmanager.hpp /dev/null \
	>/dev/null 2>&1 && echo yes)

.PHONY: all clean
.DELETE_ON_ERROR:

all: $(BUILD)/custom_ops.so $(if $(HAS_POPART),$(BUILD)/popart_ops.so)

$(BUILD)/custom_ops.so: $(HOST_SOURCES) custom_op.h half.h Makefile
	@mkdir -p $(@D)
	$(CXX) -std=c++17 -fPIC -shared -fvisibility=hidden $(CPPFLAGS) $(CXXFLAGS) $(HOST_SOURCES) $(LDFLAGS) -o $@

$(BUILD)/popart_ops.so: $(POPART_SOURCES) Makefile
	@mkdir -p $(@D)
	$(CXX) $(POPART_FLAGS) -fPIC -shared $(CPPFLAGS) $(CXXFLAGS) $(POPART_SOURCES) $(LDFLAGS) -lpopart -o $@

clean:
	rm -f $(BUILD)/custom_ops.so $(BUILD)/popart_ops.so
