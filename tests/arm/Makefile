# Compiles the programs that suite.sh runs, against the installation in $(PREFIX), into its directory `tests`.
out := $(PREFIX)/tests
# network.c needs three nodes, which take too long under emulation.
conformance := $(filter-out network,$(basename $(notdir $(wildcard ../conformance/*.c))))
programs := $(conformance:%=conformance/%) inline/rma inline/atomics inline/litmus \
	no-pie/statics static/statics norelro/statics small-stack/each_kind small-stack/bugs plain/memory plain/process
all: $(programs:%=$(out)/%)

FLAGS := -O1
# These compile for minutes when optimised.
$(addprefix $(out)/conformance/,atomics collectives reductions rma waits): FLAGS := -O0
$(out)/conformance/large $(out)/conformance/litmus: FLAGS := -O2
$(out)/inline/%: FLAGS := -Og -DSHMEMX_INLINE
$(out)/no-pie/%: FLAGS += -no-pie
$(out)/static/%: FLAGS += -static
$(out)/norelro/%: FLAGS += -Wl,-z,norelro
$(out)/small-stack/%: FLAGS += -g ../programs/small_stack.c -Wl,--wrap=main
$(out)/static/statics: $(PREFIX)/lib/libshmem.a

vpath %.c ../conformance ../programs
.SECONDEXPANSION:
$(out)/%: $$(notdir $$*).c $(wildcard ../conformance/*.h $(PREFIX)/include/*.h $(PREFIX)/include/*/*.h) Makefile
	mkdir -p $(@D)
	aarch64-linux-gnu-gcc -Wall -Wextra -Werror -pthread -I../conformance -I$(PREFIX)/include $< $(FLAGS) \
		-L$(PREFIX)/lib -lshmem -lm -Wl,-rpath,/stage/lib -o $@
