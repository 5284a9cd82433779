$(dir).skip := $(if $(CONFIG_FIO),,y)
$(dir).plugin := fio/spdk_bdev
$(dir).uses := app bdev
$(dir).modules := bdev
$(dir).cflags := -isystem $(FIO_DIR)
# fio unloads an engine after each job, but the reactors live on. Its own symbols are bound late,
# so that the programs it starts can still run when this is preloaded.
$(dir).ldlibs := -Wl,-z,nodelete,-z,lazy,--version-script=$(dir)/exports.map

# The EAL is a library of its own here. The reactors' thread-local variables are of the fast kind,
# which puts all of a file's into the loader's small reserve, and the EAL's 4 KiB do not fit.
fio_eal := $(BUILD)/fio/libpollux_eal.so
$(dir).companions := fio/libpollux_eal.so
$(dir).ldlibs += $(fio_eal) '-Wl,-rpath,$$$$ORIGIN'
$(BUILD)/fio/spdk_bdev: $(fio_eal) $(dir)/exports.map
$(fio_eal): $(BUILD)/config.mk
	@mkdir -p $(@D)
	$(call quiet,LINK)$(CC) $(all_ldflags) -shared -o $@ -Wl,-soname,$(@F),-z,nodelete \
		-Wl,--whole-archive $(filter -L% -l:librte_eal.a,$(DPDK_LIBS)) -Wl,--no-whole-archive \
		$(filter-out -l:librte_eal.a,$(DPDK_LIBS))
