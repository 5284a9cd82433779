module/bdev/uring.skip := $(if $(CONFIG_URING),,y)
module/bdev/uring.ldlibs := -luring
