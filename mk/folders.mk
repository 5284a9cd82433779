# Finds the folders that hold code, and works out what each may include and must link.

sources_in = $(filter-out $(left_out),$(wildcard $(addsuffix /*.c,$1)))
folders_in = $(sort $(patsubst %/,%,$(dir $(call sources_in,$1))))

libraries := $(call folders_in,lib/*)
modules := $(call folders_in,module/*/*)
programs := $(call folders_in,app/* examples/*)

$(foreach dir,$(modules) $(programs),$(eval -include $(dir)/build.mk))
modules := $(foreach dir,$(modules),$(if $($(dir).skip),,$(dir)))
programs := $(foreach dir,$(programs),$(if $($(dir).skip),,$(dir)))
folders := $(libraries) $(modules) $(programs)

group_of = $(patsubst %/,%,$(dir $1))
# `needs` names the modules that must be linked wherever this one is.
direct_uses = $(addprefix lib/,$($1.uses) $($(call group_of,$1).uses)) $($1.needs)
# The given folders, and every library that they reach.
closure = $(sort $1 $(foreach dir,$1,$(call closure,$(call direct_uses,$(dir)))))

modules_of = $(filter $(patsubst %,module/%/%,$($1.modules)),$(modules))
objects_of = $(patsubst %.c,$(BUILD)/obj/%.o,$(call sources_in,$1)) $($1.generated_objects)
archive_of = $(BUILD)/lib/libpollux_$(subst /,_,$(patsubst module/%,%,$(1:lib/%=%))).a
# The libraries and modules that a program links.
parts_of = $(filter $(libraries) $(modules),$(call closure,$1 $(call modules_of,$1)))
