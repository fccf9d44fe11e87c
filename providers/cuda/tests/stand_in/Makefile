# Builds $(OUT)/libcuda.so.1. The tests run this themselves.

OUT ?= build
SOURCES := $(wildcard *.cpp instructions/*.cpp)
OBJECTS := $(SOURCES:%.cpp=$(OUT)/%.o)

# Floats are rounded as each instruction says, and never fused behind its back.
FLAGS := -std=c++20 -O1 -fPIC -frounding-math -ffp-contract=off -fno-strict-aliasing -Wall -Wextra
FLAGS += $(if $(filter ON,$(WERROR)),-Werror)
# It runs where it is built, and conversions of halves are slow without the processor's help.
FLAGS += $(if $(filter x86_64,$(shell uname -m)),-march=native)

$(OUT)/libcuda.so.1: $(OBJECTS)
	$(CXX) -shared -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic -o $@ $^ -ldl

$(filter-out %/ptx.o %/driver.o %/device.o %/decoder.o,$(OBJECTS)): FLAGS += -O2

$(OUT)/%.o: %.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -MMD -c -o $@ $<

-include $(OBJECTS:.o=.d)
