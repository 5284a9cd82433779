# Makes rpc_schema.h and rpc_schema.c for each folder that has an rpc.json (docs/rpc-schema.md).

schema_tools := $(addprefix scripts/pollux_rpc/,schema.py options.py generate.py)

define schema_rule
$1.generated_objects := $(BUILD)/obj/$1/rpc_schema.o
generated_headers += $(BUILD)/gen/$1/rpc_schema.h

$(BUILD)/gen/$1/rpc_schema.h $(BUILD)/gen/$1/rpc_schema.c &: $(wildcard $1/rpc*.json) $(schema_tools)
	$$(call quiet,GEN)PYTHONPATH=scripts python3 -B -m pollux_rpc.generate $1 $(BUILD)/gen/$1

$(BUILD)/obj/$1/rpc_schema.o: $(BUILD)/gen/$1/rpc_schema.c $(BUILD)/config.mk mk/flags.mk
	@mkdir -p $$(@D)
	$$(call quiet,CC)$$(CC) $$(all_cflags) -MMD -MP -c -o $$@ $$<

$(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard $1/*.c)): | $(BUILD)/gen/$1/rpc_schema.h
endef

$(foreach dir,$(folders),$(if $(wildcard $(dir)/rpc*.json),$(eval $(call schema_rule,$(dir)))))
